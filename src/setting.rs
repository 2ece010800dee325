//! Values for a spec's fields.

use std::path::{Path, PathBuf};

/// A value for [`Spec::set`](crate::Spec::set). Numbers, `bool`, text, paths and lists of them convert to one.
#[derive(Clone, Debug)]
pub struct Setting(pub(crate) String);

impl Setting {
    /// Any value as a spec file has it, such as `Bf16`, `Lora(rank: 8)` or `(0.9, 0.95)`.
    pub fn ron(text: impl Into<String>) -> Self {
        Self(text.into())
    }
}

/// RON spells these as Rust does.
macro_rules! literals {
    ($($ty:ty),*) => {$(
        impl From<$ty> for Setting {
            fn from(value: $ty) -> Self {
                Self(format!("{value:?}"))
            }
        }
    )*};
}

literals!(bool, i32, i64, u32, u64, usize, f32, f64, &str, &String, String, &Path, &PathBuf, PathBuf);

impl<T: Into<Self>> From<Vec<T>> for Setting {
    fn from(values: Vec<T>) -> Self {
        Self(format!("[{}]", Vec::from_iter(values.into_iter().map(|value| value.into().0)).join(", ")))
    }
}

impl<T: Into<Self>, const N: usize> From<[T; N]> for Setting {
    fn from(values: [T; N]) -> Self {
        Vec::from(values).into()
    }
}
