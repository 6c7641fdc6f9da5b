//! The selector language of `docs/configuration.md`, and how it prints.

mod matching;
mod parse;
mod pattern;
mod unique;
mod words;

use std::fmt;

pub use pattern::DriverPattern;
pub use unique::lasting_selector;
pub use words::split_list;

use crate::machine::{PciAddress, PciId, Uuid};

/// Terms that must all hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Selector(Vec<Term>);

#[derive(Clone, Debug, PartialEq)]
struct Term {
    negated: bool,
    test: Test,
}

/// All text in a test is in lower case.
#[derive(Clone, Debug, PartialEq)]
enum Test {
    Is(Keyword),
    Address(PciAddress),
    Id(PciId),
    /// A glob.
    Isa(String),
    /// The first hexadecimal digits after `GPU-`.
    Serial(String),
    Uuid(Uuid),
    Index(usize),
    Name(String),
    Vendor(String),
    Driver(DriverPattern),
    ComputeUnits(Comparison, u32),
    /// In bytes.
    Memory(Comparison, u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Keyword {
    All,
    Gpu,
    Cpu,
    Accelerator,
    Discrete,
    Integrated,
    Overridden,
    Incompatible,
    Duplicate,
}

/// A keyword prints as its first spelling.
const KEYWORDS: [(&str, Keyword); 11] = [
    ("all", Keyword::All),
    ("gpu", Keyword::Gpu),
    ("cpu", Keyword::Cpu),
    ("accelerator", Keyword::Accelerator),
    ("discrete", Keyword::Discrete),
    ("dgpu", Keyword::Discrete),
    ("integrated", Keyword::Integrated),
    ("igpu", Keyword::Integrated),
    ("overridden", Keyword::Overridden),
    ("incompatible", Keyword::Incompatible),
    ("duplicate", Keyword::Duplicate),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Comparison {
    AtMost,
    AtLeast,
    Less,
    More,
    Equal,
}

/// Longer signs come first, so that the first one that fits is the whole sign.
const COMPARISONS: [(&str, Comparison); 5] = [
    ("<=", Comparison::AtMost),
    (">=", Comparison::AtLeast),
    ("<", Comparison::Less),
    (">", Comparison::More),
    ("=", Comparison::Equal),
];

const MEMORY_UNITS: [(&str, u32); 5] = [("t", 40), ("g", 30), ("m", 20), ("k", 10), ("", 0)];

fn spelling<T: PartialEq>(table: &[(&'static str, T)], value: &T) -> &'static str {
    table.iter().find(|entry| entry.1 == *value).map_or("", |entry| entry.0)
}

impl Selector {
    fn tests(&self) -> impl Iterator<Item = &Test> {
        self.0.iter().map(|term| &term.test)
    }

    /// The first position in the default order that it names, if it names one.
    pub fn index(&self) -> Option<usize> {
        self.tests()
            .find_map(|test| if let Test::Index(index) = test { Some(*index) } else { None })
    }

    pub fn needs_models(&self) -> bool {
        self.tests().any(|test| matches!(test, Test::Name(_)))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (nth, Term { negated, test }) in self.0.iter().enumerate() {
            write!(
                f,
                "{}{}{test}",
                if nth > 0 { " " } else { "" },
                if *negated { "not " } else { "" }
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Is(keyword) => f.write_str(spelling(&KEYWORDS, keyword)),
            Self::Address(address) => address.fmt(f),
            Self::Id(id) => id.fmt(f),
            Self::Isa(glob) => f.write_str(glob),
            Self::Serial(digits) => write!(f, "GPU-{digits}"),
            Self::Uuid(uuid) => uuid.fmt(f),
            Self::Index(index) => index.fmt(f),
            Self::Name(name) => write!(f, "name={}", words::quote(name)),
            Self::Vendor(vendor) => write!(f, "vendor={}", words::quote(vendor)),
            Self::Driver(driver) => write!(f, "driver={driver}"),
            Self::ComputeUnits(sign, units) => {
                write!(f, "cu{}{units}", spelling(&COMPARISONS, sign))
            }
            Self::Memory(sign, bytes) => {
                let exact = MEMORY_UNITS.iter().find(|(_, shift)| bytes.trailing_zeros() >= *shift);
                let (unit, shift) = exact.unwrap_or(&("", 0));
                write!(
                    f,
                    "memory{}{}{}",
                    spelling(&COMPARISONS, sign),
                    bytes >> shift,
                    unit.to_uppercase()
                )
            }
        }
    }
}
