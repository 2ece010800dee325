//! Out-parameters and opaque handles.

use std::mem::MaybeUninit;

use crate::status::{Code, Result};

/// A pointer through which a function gives a result.
#[repr(transparent)]
pub struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    pub fn set(self, value: T) -> Result {
        self.0.ok_or_else(|| Code::InvalidValue.because("the pointer for the result is null"))?.write(value);
        Ok(())
    }
}

/// What the caller holds as a pointer to an opaque type.
pub type Handle = usize;

/// Objects of one kind. A handle is never given out twice, nor by two kinds, so a stale or mixed-up one is noticed.
pub struct Table<T> {
    kind: &'static str,
    live: std::collections::BTreeMap<Handle, T>,
}

pub fn fresh_handle() -> Handle {
    use std::sync::atomic::{AtomicUsize, Ordering};
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(0x10, Ordering::Relaxed)
}

impl<T> Table<T> {
    pub const fn new(kind: &'static str) -> Self {
        Self { kind, live: std::collections::BTreeMap::new() }
    }

    pub fn insert(&mut self, value: T) -> Handle {
        let handle = fresh_handle();
        self.live.insert(handle, value);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        let kind = self.kind;
        self.live.get_mut(&handle).ok_or_else(|| Code::InvalidHandle.because(format!("{handle:#x} is no live {kind}")))
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.get(handle)?;
        Ok(self.live.remove(&handle).expect("it was just found"))
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.live.retain(|_, value| keep(value));
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.live.values()
    }

    pub fn values(&mut self) -> impl Iterator<Item = &mut T> {
        self.live.values_mut()
    }
}
