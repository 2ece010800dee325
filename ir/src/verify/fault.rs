//! The rules, and how a breach of one is told.

use crate::Diagnostic;

pub(super) type Checked<T = ()> = Result<T, Fault>;

#[derive(Clone, Copy, Debug)]
pub(super) enum Rule {
    Job,
    Reference,
    Capacity,
    Budget,
    Bounds,
    Alignment,
    Ownership,
    Ports,
    Groups,
    State,
    Parameters,
    Types,
    ReadOnly,
    Device,
    Initialized,
    Overlap,
    Collectives,
    Events,
    Reduction,
    Update,
    Caches,
    Loops,
}

impl Rule {
    const fn statement(self) -> &'static str {
        match self {
            Self::Job => "the job's numbers make sense",
            Self::Reference => "every id names something",
            Self::Capacity => "capacities hold every pass",
            Self::Budget => "the peak is within the budget",
            Self::Bounds => "everything lies inside its buffer, frame and arena",
            Self::Alignment => "everything is aligned",
            Self::Ownership => "each lasting buffer has one owner",
            Self::Ports => "ports are as the host expects",
            Self::Groups => "a group has one role and one dtype",
            Self::State => "optimizer state lies beside its shard",
            Self::Parameters => "each parameter has its own place in a group",
            Self::Types => "types and shapes agree",
            Self::ReadOnly => "what is read-only is never written",
            Self::Device => "kernels and collectives touch only the device, but for lookups and sweeps",
            Self::Initialized => "no read comes before a write",
            Self::Overlap => "live buffers do not overlap",
            Self::Collectives => "collectives fit the target",
            Self::Events => "events order every use across streams",
            Self::Reduction => "every sum is reduced exactly once",
            Self::Update => "a step updates every trainable group once",
            Self::Caches => "a cache belongs to one op of decoding",
            Self::Loops => "a loop over tiles gives what one pass over all tokens would",
        }
    }
}

#[derive(Debug)]
pub(super) struct Fault {
    rule: Rule,
    detail: String,
}

impl Fault {
    pub fn new(rule: Rule, detail: String) -> Self {
        Self { rule, detail }
    }

    pub fn within(self, place: String) -> Self {
        Self { detail: format!("{}\n  in {place}", self.detail), ..self }
    }

    /// Quotes the text form of what is at fault.
    pub fn at(self, place: String, quote: String) -> Self {
        self.within(format!("{place}:\n    {}", quote.replace('\n', "\n    ")))
    }
}

#[doc(hidden)]
impl From<Fault> for Diagnostic {
    fn from(Fault { rule, detail }: Fault) -> Self {
        Self::new(
            format!("the plan breaks the rule that {}: {detail}", rule.statement()),
            "make a new plan with `ftc compile`; if that is where this one came from, please report it as a bug in ftc",
        )
    }
}

/// Returns a fault under a rule.
macro_rules! reject {
    ($rule:ident, $($detail:tt)+) => {
        return Err($crate::verify::fault::Fault::new($crate::verify::fault::Rule::$rule, format!($($detail)+)))
    };
}

/// Rejects unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($fault:tt)+) => {
        if !$holds {
            $crate::verify::fault::reject!($($fault)+);
        }
    };
}

pub(super) use {ensure, reject};

/// The item that an id names.
pub(super) fn find<'a, T>(items: &'a [T], id: usize, noun: &str) -> Checked<&'a T> {
    items.get(id).ok_or_else(|| Fault::new(Rule::Reference, format!("there is no {noun} {id}")))
}
