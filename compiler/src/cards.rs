//! The GPUs that the compiler knows by name, and the rates that it expects of them. None of the rates is measured.

use ftc_ir::plan::Rates;
use ftc_ir::{DType, Diagnostic, Result};

use crate::spec::parse_size;

/// Cards of one class reach about the same shares of their peaks.
#[derive(Clone, Copy)]
enum Class {
    Ampere,
    Hopper,
    Blackwell,
    /// Its tensor cores are held back by its power limit.
    Workstation,
    GeForce,
}

pub(crate) struct Card {
    pub name: &'static str,
    class: Class,
    /// What a process can allocate, rounded down.
    gib: f64,
    /// Dense peaks from the data sheets, in TFLOP/s, with f32 accumulation.
    bf16: f64,
    f32: f64,
    /// In GB/s, one way.
    memory: f64,
    link: f64,
    pcie: f64,
}

macro_rules! cards {
    ($($name:literal $class:ident $gib:literal $bf16:literal $f32:literal $memory:literal $link:literal $pcie:literal;)*) => {
        &[$(Card {
            name: $name, class: Class::$class, gib: $gib, bf16: $bf16, f32: $f32,
            memory: $memory as f64, link: $link as f64, pcie: $pcie as f64,
        }),*]
    };
}

/// Of two with one name before the hyphen, the first goes by that alone.
const CARDS: &[Card] = cards! {
    "A100-80GB"          Ampere       79.0   312.0   19.5  2039  300  32;
    "A100-40GB"          Ampere       39.3   312.0   19.5  1555  300  32;
    "H100"               Hopper       79.0   989.0   67.0  3350  450  64;
    "H100 PCIe"          Hopper       79.0   756.0   51.0  2000   64  64;
    "H200"               Hopper      139.0   989.0   67.0  4800  450  64;
    "B200"               Blackwell   178.0  2250.0   75.0  7700  900  64;
    "L4"                 Workstation  22.0   121.0   30.3   300   32  32;
    "L40"                Workstation  44.3   181.0   90.5   864   32  32;
    "L40S"               Workstation  44.3   362.0   91.6   864   32  32;
    "A10"                Workstation  22.0   125.0   31.2   600   32  32;
    "A10G"               GeForce      22.0    70.0   31.5   600   32  32;
    "A30"                Ampere       23.5   165.0   10.3   933   32  32;
    "A40"                Workstation  44.3   149.7   37.4   696   32  32;
    "RTX A4000"          Workstation  15.5    76.7   19.2   448   32  32;
    "RTX A5000"          Workstation  23.5   111.1   27.8   768   32  32;
    "RTX A6000"          Workstation  47.4   154.8   38.7   768   32  32;
    "RTX 6000 Ada"       Workstation  47.4   364.0   91.1   960   32  32;
    "RTX PRO 6000"       Workstation  94.9   503.8  126.0  1792   64  64;
    "RTX 3060"           GeForce      11.6    25.5   12.7   360   16  32;
    "RTX 3060 Ti"        GeForce       7.6    32.4   16.2   448   16  32;
    "RTX 3070"           GeForce       7.6    40.6   20.3   448   16  32;
    "RTX 3070 Ti"        GeForce       7.6    43.5   21.7   608   16  32;
    "RTX 3080"           GeForce       9.6    59.5   29.8   760   16  32;
    "RTX 3080 Ti"        GeForce      11.6    68.2   34.1   912   16  32;
    "RTX 3090"           GeForce      23.5    71.0   35.6   936   16  32;
    "RTX 3090 Ti"        GeForce      23.5    80.0   40.0  1008   16  32;
    "RTX 4060"           GeForce       7.6    30.2   15.1   272    8  16;
    "RTX 4060 Ti-8GB"    GeForce       7.6    44.1   22.1   288    8  16;
    "RTX 4060 Ti-16GB"   GeForce      15.5    44.1   22.1   288    8  16;
    "RTX 4070"           GeForce      11.6    58.3   29.1   504   16  32;
    "RTX 4070 Super"     GeForce      11.6    71.0   35.5   504   16  32;
    "RTX 4070 Ti"        GeForce      11.6    80.2   40.1   504   16  32;
    "RTX 4070 Ti Super"  GeForce      15.5    88.2   44.1   672   16  32;
    "RTX 4080"           GeForce      15.5    97.5   48.7   717   16  32;
    "RTX 4080 Super"     GeForce      15.5   104.4   52.2   736   16  32;
    "RTX 4090"           GeForce      23.5   165.0   82.6  1008   16  32;
    "RTX 5060"           GeForce       7.5    38.4   19.2   448   16  32;
    "RTX 5060 Ti-8GB"    GeForce       7.5    47.4   23.7   448   16  32;
    "RTX 5060 Ti-16GB"   GeForce      15.4    47.4   23.7   448   16  32;
    "RTX 5070"           GeForce      11.4    61.7   30.9   672   32  64;
    "RTX 5070 Ti"        GeForce      15.4    87.9   43.9   896   32  64;
    "RTX 5080"           GeForce      15.4   112.6   56.3   960   32  64;
    "RTX 5090"           GeForce      31.3   209.5  104.8  1792   32  64;
};

/// Cards that are still rented or owned, each with its architecture.
const TOO_OLD: [(&str, u32); 8] = [
    ("T4", 75),
    ("V100", 70),
    ("P100", 60),
    ("P40", 61),
    ("RTX 2060", 75),
    ("RTX 2070", 75),
    ("RTX 2080", 75),
    ("Titan RTX", 75),
];
/// The shares of a data sheet's rates that kernels reach in memory, and transfers on a link.
const OF_MEMORY: f64 = 0.8;
const OF_LINKS: f64 = 0.65;

impl Class {
    /// The library's share of the peak. Then, as shares of that, attention, ftc's own products and linear attention. Only
    /// attention uses Hopper's larger instructions, and nothing Blackwell's.
    const fn shares(self) -> [f64; 4] {
        match self {
            Self::Ampere => [0.75, 0.55, 0.7, 0.2],
            Self::Hopper => [0.72, 0.45, 0.4, 0.1],
            Self::Blackwell => [0.6, 0.2, 0.25, 0.06],
            Self::Workstation => [0.55, 0.6, 0.75, 0.25],
            Self::GeForce => [0.85, 0.6, 0.8, 0.3],
        }
    }
}

/// In lower case, with no vendor and no punctuation.
fn words(name: &str) -> Vec<String> {
    let words = name.split([' ', '-', '_']).map(str::to_lowercase);
    words.filter(|word| !["", "nvidia", "geforce", "tesla"].contains(&word.as_str())).collect()
}

fn holds_words(name: &str, part: &str) -> bool {
    let part = words(part);
    words(name).windows(part.len()).any(|run| run == part)
}

impl Card {
    /// The card and its memory. A bare size stands for a card of that size with the first card's rates.
    pub fn named(name: &str) -> Result<(&'static Self, usize)> {
        let plain = |name: &str| words(name).concat().replace("rtx", "");
        let spelt = |card: &&Self| {
            [card.name, card.model()].map(plain).contains(&plain(name))
                || (card.name, &*plain(name)) == ("H100", "h10080gb")
        };
        let named = CARDS.iter().find(spelt).map(|card| (card, card.capacity()));
        named.or_else(|| Some((&CARDS[0], parse_size(name)?))).ok_or_else(|| {
            let fault = match TOO_OLD.iter().find(|(old, _)| holds_words(name, old) || plain(name) == plain(old)) {
                Some((old, architecture)) => Diagnostic::new(
                    format!("the {old} is too old: it is sm_{architecture}, with no tensor cores for bf16 and no asynchronous copies"),
                    "use an L4, an A10, an A100, an RTX 30 card or anything newer, or use `device: Cpu`",
                ),
                None => {
                    let names = Vec::from_iter(CARDS.iter().map(|card| card.name)).join(", ");
                    let remedy = format!("give a size, as in `Cuda(\"48GiB\")`, or one of: {names}");
                    Diagnostic::new(format!("ftc does not know the card `{name}`"), remedy)
                }
            };
            fault.in_field("target.device")
        })
    }

    /// The listed card most like a real one: the longest model in its name if there is one, then the closest in memory.
    pub fn nearest(name: &str, memory: usize) -> &'static Self {
        let distance = |card: &&Self| {
            let matched = if holds_words(name, card.model()) { card.model().len() } else { 0 };
            (std::cmp::Reverse(matched), card.capacity().abs_diff(memory) >> 30)
        };
        CARDS.iter().min_by_key(distance).unwrap_or(&CARDS[0])
    }

    fn model(&self) -> &'static str {
        self.name.split('-').next().unwrap_or(self.name)
    }

    fn capacity(&self) -> usize {
        (self.gib * f64::from(1 << 30)) as usize
    }

    fn flops(&self, dtype: DType) -> f64 {
        1e12 * if dtype == DType::F32 { self.f32 } else { self.bf16 }
    }

    pub fn rates(&self, dtype: DType) -> Rates {
        // With no tensor cores at work, the classes are alike.
        let [library, attention, own_products, recurrence] =
            if dtype == DType::F32 { [0.75, 0.3, 0.5, 0.2] } else { self.class.shares() };
        let [link, network, host] = [self.link, 25.0, self.pcie].map(|peak| peak * 1e9 * OF_LINKS);
        Rates {
            hardware: format!("the {}", self.name),
            flops: self.flops(dtype) * library,
            attention,
            own_products,
            recurrence,
            sequences: 1,
            memory: self.memory * 1e9 * OF_MEMORY,
            overlaps: true,
            link,
            network,
            host,
            launch: 4e-6,
            latency: 2e-5,
        }
    }
}

/// The listed card whose rates stand for a plan's, with its peak FLOPs and bytes of memory a second, and whether it is a Hopper.
pub fn peaks(name: &str, memory: usize, dtype: DType) -> (&'static str, f64, f64, bool) {
    let card = Card::named(name).map_or_else(|_| Card::nearest(name, memory), |(card, _)| card);
    (card.name, card.flops(dtype), card.memory * 1e9, matches!(card.class, Class::Hopper))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_card_takes_the_rates_of_its_model_or_of_its_size() {
        for (name, gib, listed) in [
            ("NVIDIA H100 80GB HBM3", 79, "H100"),
            ("NVIDIA A100-SXM4-40GB", 39, "A100-40GB"),
            ("NVIDIA A100 80GB PCIe", 79, "A100-80GB"),
            ("NVIDIA A10", 22, "A10"),
            ("NVIDIA L20", 44, "L40"),
            ("NVIDIA H100 PCIe", 79, "H100 PCIe"),
            ("NVIDIA GeForce RTX 4090", 23, "RTX 4090"),
            ("NVIDIA GeForce RTX 4070 Ti SUPER", 15, "RTX 4070 Ti Super"),
            ("NVIDIA GeForce RTX 4060 Ti", 15, "RTX 4060 Ti-16GB"),
            ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 95, "RTX PRO 6000"),
        ] {
            assert_eq!(Card::nearest(name, gib << 30).name, listed);
        }
    }

    #[test]
    fn every_card_goes_by_its_name_and_its_usual_spellings() {
        let spellings =
            [("a100", "A100-80GB"), ("4090", "RTX 4090"), ("rtx3060ti", "RTX 3060 Ti"), ("A6000", "RTX A6000")];
        for (given, listed) in CARDS.iter().map(|card| (card.name, card.name)).chain(spellings) {
            assert_eq!(Card::named(given).unwrap().0.name, listed);
        }
    }

    #[test]
    fn an_old_card_is_refused_with_the_reason() {
        for name in ["T4", "Tesla V100-SXM2-16GB", "RTX 2080 Ti"] {
            let cause = Card::named(name).err().unwrap().cause.clone();
            assert!(cause.contains("too old") && cause.contains("bf16"), "{cause}");
        }
    }
}
