//! What a selector is made of, and how it prints.

use std::fmt;

use super::pattern::DriverPattern;
use super::words;
use crate::inventory::{PciAddress, PciId, RenderNode, Uuid};

/// Terms that must all hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Selector(pub(super) Vec<Term>);

#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    pub is_negated: bool,
    pub test: Test,
}

/// All text in a test is in lower case.
#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    Is(Keyword),
    Address(PciAddress),
    Id(PciId),
    /// A glob.
    Isa(String),
    /// The first hexadecimal digits after `GPU-`.
    Serial(String),
    Uuid(Uuid),
    RenderNode(RenderNode),
    NumaNode(u32),
    Index(usize),
    Name(String),
    Vendor(String),
    Driver(DriverPattern),
    ComputeUnits(Comparison, u32),
    /// In bytes.
    Memory(Comparison, u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keyword {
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
pub const KEYWORDS: [(&str, Keyword); 12] = [
    ("all", Keyword::All),
    ("gpu", Keyword::Gpu),
    ("cpu", Keyword::Cpu),
    ("accelerator", Keyword::Accelerator),
    ("discrete", Keyword::Discrete),
    ("dgpu", Keyword::Discrete),
    ("integrated", Keyword::Integrated),
    ("igpu", Keyword::Integrated),
    ("apu", Keyword::Integrated),
    ("overridden", Keyword::Overridden),
    ("incompatible", Keyword::Incompatible),
    ("duplicate", Keyword::Duplicate),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Comparison {
    AtMost,
    AtLeast,
    Less,
    More,
    Equal,
}

/// Longer signs come first, so that the first one that fits is the whole sign.
pub const COMPARISONS: [(&str, Comparison); 5] = [
    ("<=", Comparison::AtMost),
    (">=", Comparison::AtLeast),
    ("<", Comparison::Less),
    (">", Comparison::More),
    ("=", Comparison::Equal),
];

/// Each unit, and its size as a power of two.
pub const MEMORY_UNITS: [(&str, u32); 5] = [("t", 40), ("g", 30), ("m", 20), ("k", 10), ("", 0)];

fn spelling<T: PartialEq>(table: &[(&'static str, T)], wanted: &T) -> &'static str {
    table.iter().find(|(_, value)| value == wanted).map_or("", |(spelling, _)| spelling)
}

impl Test {
    fn is_about_opencl(&self) -> bool {
        matches!(self, Self::Driver(_) | Self::Is(Keyword::Duplicate))
    }
}

impl From<Test> for Term {
    fn from(test: Test) -> Self {
        Self { is_negated: false, test }
    }
}

impl Selector {
    pub fn at(address: PciAddress) -> Self {
        Self(vec![Test::Address(address).into()])
    }

    fn tests(&self) -> impl Iterator<Item = &Test> {
        self.0.iter().map(|term| &term.test)
    }

    /// The first position in the default order that it names, if it names one.
    pub fn index(&self) -> Option<usize> {
        self.tests().find_map(|test| match test {
            Test::Index(index) => Some(*index),
            _ => None,
        })
    }

    /// Whether it has a term that only an OpenCL device can answer.
    pub fn is_about_opencl(&self) -> bool {
        self.tests().any(Test::is_about_opencl)
    }

    pub fn needs_models(&self) -> bool {
        self.tests().any(|test| matches!(test, Test::Name(_)))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let terms: Vec<String> = self.0.iter().map(Term::to_string).collect();
        f.write_str(&terms.join(" "))
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.is_negated {
            f.write_str("not ")?;
        }
        match &self.test {
            Test::Is(keyword) => f.write_str(spelling(&KEYWORDS, keyword)),
            Test::Address(address) => address.fmt(f),
            Test::Id(id) => id.fmt(f),
            Test::Isa(glob) => f.write_str(glob),
            Test::Serial(digits) => write!(f, "GPU-{digits}"),
            Test::Uuid(uuid) => uuid.fmt(f),
            Test::RenderNode(RenderNode(minor)) => write!(f, "renderD{minor}"),
            Test::NumaNode(node) => write!(f, "numa={node}"),
            Test::Index(index) => index.fmt(f),
            Test::Name(name) => write!(f, "name={}", words::quote(name)),
            Test::Vendor(vendor) => write!(f, "vendor={}", words::quote(vendor)),
            Test::Driver(driver) => write!(f, "driver={driver}"),
            Test::ComputeUnits(sign, units) => {
                write!(f, "cu{}{units}", spelling(&COMPARISONS, sign))
            }
            Test::Memory(sign, bytes) => {
                write!(f, "memory{}{}", spelling(&COMPARISONS, sign), in_largest_unit(*bytes))
            }
        }
    }
}

fn in_largest_unit(bytes: u64) -> String {
    let exact = MEMORY_UNITS.into_iter().find(|&(_, power)| bytes.trailing_zeros() >= power);
    let (unit, power) = exact.unwrap_or(("", 0));
    format!("{}{}", bytes >> power, unit.to_uppercase())
}
