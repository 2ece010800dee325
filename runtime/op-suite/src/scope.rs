//! Which of an op's cases are made.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// What `ftc doctor` runs on a user's card: sizes that between them launch every kernel, with finite values.
    Quick,
    /// What the tests run: those cases, and all the others.
    Full,
}

impl Scope {
    /// Cases that are made only for the full scope.
    pub(crate) fn if_full<I: IntoIterator>(self, cases: impl FnOnce() -> I) -> impl Iterator<Item = I::Item> {
        (self == Self::Full).then(cases).into_iter().flatten()
    }
}

/// The sizes that an op is tried at.
pub(crate) struct Sizes<T: 'static> {
    pub quick: &'static [T],
    pub more: &'static [T],
}

impl<T: Copy> Sizes<T> {
    pub fn of(&self, scope: Scope) -> std::vec::IntoIter<T> {
        [self.quick, if scope == Scope::Full { self.more } else { &[] }].concat().into_iter()
    }
}
