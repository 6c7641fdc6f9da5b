//! Selectors such as `discrete not vendor=amd`: their syntax tree, parsing and printing. A parse
//! error is one short sentence, with the likely fix.
//!
//! `docs/extending.md` has the steps for adding a selector.

use std::fmt;
use std::str::FromStr;

use wildmatch::WildMatch;

use super::error::ParseError;
use super::values::{Driver, Family};
use crate::gpu::{Isa, PciAddress, PciId, RenderNode, Uuid, Vendor};
use crate::sys::text::{closest, decimal, hex, quoted};

/// A condition on a GPU or a device: terms that must all hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Selector(pub Vec<Term>);

/// A test, or `not` and a test.
#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    pub is_negated: bool,
    pub test: Test,
}

/// What a term asks of a GPU or a device. All text in it is in lower case.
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

/// The spellings of each keyword. It prints as its first.
const KEYWORDS: [(&str, Keyword); 12] = [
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

/// The keys of `key=value` terms.
const KEYS: &[(&str, ValueParser)] = {
    use ValueParser::{Compares, Equals};
    &[
        ("name", Equals(|value| Ok(Test::Name(value.to_owned())))),
        ("vendor", Equals(parse_vendor)),
        ("driver", Equals(|value| DriverPattern::new(value.to_owned()).map(Test::Driver))),
        ("numa", Equals(parse_numa_node)),
        ("cu", Compares(parse_compute_units)),
        ("min-cu", Equals(|value| parse_compute_units(Comparison::AtLeast, value))),
        ("max-cu", Equals(|value| parse_compute_units(Comparison::AtMost, value))),
        ("memory", Compares(parse_memory)),
        ("min-memory", Equals(|value| parse_memory(Comparison::AtLeast, value))),
        ("max-memory", Equals(|value| parse_memory(Comparison::AtMost, value))),
    ]
};

/// How a key's value becomes a test.
#[derive(Clone, Copy)]
enum ValueParser {
    /// The key takes only `=`.
    Equals(fn(&str) -> Result<Test, ParseError>),
    /// It takes `<`, `<=`, `>` and `>=` too.
    Compares(fn(Comparison, &str) -> Result<Test, ParseError>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Comparison {
    AtMost,
    AtLeast,
    Less,
    More,
    Equal,
}

/// The signs of comparisons. Longer ones come first, so that the first match is the whole sign.
const COMPARISONS: [(&str, Comparison); 5] = [
    ("<=", Comparison::AtMost),
    (">=", Comparison::AtLeast),
    ("<", Comparison::Less),
    (">", Comparison::More),
    ("=", Comparison::Equal),
];

/// Each unit, and its size as a power of two.
const MEMORY_UNITS: [(&str, u32); 5] = [("t", 40), ("g", 30), ("m", 20), ("k", 10), ("", 0)];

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

    /// The first index (`#` in `clsteer list`) that it names, if it names one.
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

    /// Whether it has an id that may be an NVIDIA GPU's UUID. AMD's unique ids have 16 digits.
    pub fn may_have_nvidia_uuid(&self) -> bool {
        self.tests().any(|test| match test {
            Test::Serial(digits) => digits.len() != 16,
            _ => matches!(test, Test::Uuid(_)),
        })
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
            Test::Name(name) => write!(f, "name={}", quote(name)),
            Test::Vendor(vendor) => write!(f, "vendor={}", quote(vendor)),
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

fn spelling<T: PartialEq>(table: &[(&'static str, T)], wanted: &T) -> &'static str {
    table.iter().find(|(_, value)| value == wanted).map_or("", |(spelling, _)| spelling)
}

fn in_largest_unit(bytes: u64) -> String {
    let exact = MEMORY_UNITS.into_iter().find(|&(_, power)| bytes.trailing_zeros() >= power);
    let (unit, power) = exact.unwrap_or(("", 0));
    format!("{}{}", bytes >> power, unit.to_uppercase())
}

impl FromStr for Selector {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        // Text from a web page has no-break spaces.
        let plain = text.replace('\u{a0}', " ").to_lowercase();
        let (mut terms, mut errors) = (Vec::new(), Vec::new());
        let (mut is_negated, mut ends_in_not) = (false, false);
        for word in split_terms(&plain) {
            ends_in_not = word == "not";
            if ends_in_not {
                is_negated = !is_negated;
                continue;
            }
            let Some(word) = unquote(&word) else {
                return Err(ParseError::new(format!("a quote is not closed in {}", quoted(text))));
            };
            match parse_test(&word) {
                Ok(test) => terms.push(Term { is_negated, test }),
                Err(error) => errors.push(error),
            }
            is_negated = false;
        }
        // A word that resembles no term is most likely part of a model's name, as all the rest is.
        if let Some(unlike_any) = errors.iter().find(|error| error.hint.is_none()) {
            return Err(suggest_name(unlike_any.clone(), text));
        }
        if let Some(first) = errors.into_iter().next() {
            Err(first)
        } else if ends_in_not {
            Err(ParseError::new("`not` needs a term after it, as in `not integrated`"))
        } else if terms.is_empty() {
            Err(ParseError::new("a selector is empty").with_hint("`all` matches every device"))
        } else {
            Ok(Self(terms))
        }
    }
}

fn suggest_name(error: ParseError, selector: &str) -> ParseError {
    let name = selector.rsplit_once('=').map_or(selector, |(_, name)| name);
    let term = format!("name={}", quote(name.trim()));
    error.with_hint(format!("did you mean {}?", quoted(&term)))
}

fn parse_test(word: &str) -> Result<Test, ParseError> {
    if let Some(sign) = word.find(['=', '<', '>']) {
        return parse_comparison(&word[..sign], &word[sign..]);
    }
    if let Some(&(_, keyword)) = KEYWORDS.iter().find(|(name, _)| *name == word) {
        Ok(Test::Is(keyword))
    } else if let Ok(address) = word.parse() {
        Ok(Test::Address(address))
    } else if let Ok(id) = word.parse() {
        Ok(Test::Id(id))
    } else if let Ok(uuid) = word.parse() {
        Ok(Test::Uuid(uuid))
    } else if let Ok(node) = word.parse() {
        Ok(Test::RenderNode(node))
    } else if let Some(index) = decimal(word) {
        Ok(Test::Index(index))
    } else if let Some(glob) = isa_glob(word) {
        Ok(Test::Isa(glob))
    } else if let Some(digits) = serial_digits(word) {
        Ok(Test::Serial(digits))
    } else {
        Err(unknown_word(word))
    }
}

fn isa_glob(word: &str) -> Option<String> {
    let rest = word.strip_prefix("gfx")?;
    let is_glob = rest.contains(['*', '?'])
        && rest.chars().all(|c| c.is_ascii_hexdigit() || "*?".contains(c));
    if is_glob {
        return Some(word.to_owned());
    }
    // A name pasted from clinfo may have features, which say nothing about the chip.
    Some(word.parse::<Isa>().ok()?.to_string())
}

fn serial_digits(word: &str) -> Option<String> {
    let digits = word.strip_prefix("gpu-")?.replace('-', "");
    (hex::<u128>(&digits).is_some() && digits.len() <= 32).then_some(digits)
}

fn unknown_word(word: &str) -> ParseError {
    let error = ParseError::new(format!("unknown selector {}", quoted(word)));
    let keywords = KEYWORDS.iter().map(|(name, _)| *name).chain(["not"]);
    let is_position = word.split_once('.').is_some_and(|(platform, device)| {
        decimal::<usize>(platform).is_some() && decimal::<usize>(device).is_some()
    });
    if Vendor::named(word).is_some() {
        error.meaning(format!("vendor={word}"))
    } else if Family::named(word).is_some() {
        error.meaning(format!("driver={word}"))
    } else if matches!(word, "and" | "or") {
        error.with_hint("a space means \"and\", a comma \"or\"")
    } else if word.starts_with(['!', '-']) {
        error.with_hint("the opposite of a term is `not TERM`")
    } else if let Some(keyword) = closest(word, keywords) {
        error.meaning(keyword)
    } else if is_position {
        error.with_hint("that is a position, and a selector takes the # column of `clsteer list`")
    } else if word.starts_with("gfx") {
        error.with_hint("an ISA is like `gfx1036` or `gfx103*`")
    } else if word.starts_with("gpu-") {
        error.with_hint("hexadecimal digits follow `GPU-`")
    } else if word.starts_with("/dev/") || word.starts_with("render") || word.starts_with("card") {
        error.with_hint("a render node is like `renderD128` or `/dev/dri/renderD128`")
    } else if word.contains(':') || word.starts_with("pci-") {
        error.with_hint("a PCI address is like `0000:03:00.0`, a PCI id like `1002:744c`")
    } else {
        error
    }
}

/// Parses `key=value` or a comparison. `rest` is the sign and the value.
fn parse_comparison(key: &str, rest: &str) -> Result<Test, ParseError> {
    let split = |(sign, comparison)| Some((comparison, rest.strip_prefix(sign)?));
    let (sign, value) =
        COMPARISONS.into_iter().find_map(split).unwrap_or((Comparison::Equal, rest));
    let key = key.replace('_', "-");
    let Some(&(_, parser)) = KEYS.iter().find(|(name, _)| *name == key) else {
        return Err(unknown_key(&key));
    };
    if sign != Comparison::Equal && matches!(parser, ValueParser::Equals(_)) {
        let error = ParseError::new(format!("`{key}` cannot be compared"));
        return Err(error.with_hint(format!("write `{key}=`")));
    }
    if value.is_empty() || value.len() > 255 {
        let error = ParseError::new(format!("`{key}` has no usable value"));
        return Err(error.with_hint("it takes 1 to 255 characters"));
    }
    match parser {
        ValueParser::Equals(parse) => parse(value),
        ValueParser::Compares(parse) => parse(sign, value),
    }
}

fn parse_numa_node(value: &str) -> Result<Test, ParseError> {
    value.parse().map(Test::NumaNode).map_err(|_| not_a("a node's number", value, "numa=1"))
}

fn parse_compute_units(sign: Comparison, value: &str) -> Result<Test, ParseError> {
    let units = value.parse().map_err(|_| not_a("a count", value, "cu=40"))?;
    Ok(Test::ComputeUnits(sign, units))
}

fn parse_memory(sign: Comparison, value: &str) -> Result<Test, ParseError> {
    let bytes = parse_size(value).ok_or_else(|| not_a("a size", value, "min-memory=4G"))?;
    Ok(Test::Memory(sign, bytes))
}

fn not_a(what: &str, value: &str, example: &str) -> ParseError {
    let error = ParseError::new(format!("{} is not {what}", quoted(value)));
    error.with_hint(format!("write it like `{example}`"))
}

fn unknown_key(key: &str) -> ParseError {
    let error = ParseError::new(format!("unknown selector key {}", quoted(key)));
    let meant = match key {
        "model" => Some("name"),
        "mem" | "vram" => Some("memory"),
        _ => closest(key, KEYS.iter().map(|(name, _)| *name)),
    };
    match meant {
        Some(meant) => error.meaning(format!("{meant}=")),
        None => {
            let keys = KEYS.iter().filter(|(name, _)| !name.contains('-'));
            let mut keys: Vec<String> = keys.map(|(name, _)| format!("{name}=")).collect();
            let last = keys.pop().unwrap_or_default();
            error.with_hint(format!("there are {} and {last}", keys.join(", ")))
        }
    }
}

fn parse_vendor(value: &str) -> Result<Test, ParseError> {
    match closest(value, Vendor::ALL.map(Vendor::name)) {
        Some(meant) if meant != value => {
            Err(ParseError::new(format!("unknown vendor {}", quoted(value))).meaning(meant))
        }
        _ => Ok(Test::Vendor(value.to_owned())),
    }
}

/// Parses `4g`, `4gb`, `1.5gib` or bytes. A size below a MiB is refused, as its unit was surely
/// forgotten.
fn parse_size(value: &str) -> Option<u64> {
    let value = value.strip_suffix("ib").or(value.strip_suffix('b')).unwrap_or(value);
    let (number, power) =
        MEMORY_UNITS.iter().find_map(|(unit, power)| Some((value.strip_suffix(unit)?, power)))?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.len() >= 10 {
        return None;
    }
    let digits: u64 = format!("{whole}{fraction}").parse().ok()?;
    let bytes = (u128::from(digits) << power) / 10_u128.pow(fraction.len() as u32);
    (1 << 20..1 << 60).contains(&bytes).then_some(bytes as u64)
}

const SIGNS: [char; 3] = ['=', '<', '>'];

/// Splits `text` wherever `is_separator` holds outside quotes. The pieces keep their quotes.
fn split_unquoted(text: &str, is_separator: impl Fn(char) -> bool) -> impl Iterator<Item = &str> {
    let mut open = None;
    let splits_at = move |c: char| {
        match (open, c) {
            (None, '"' | '\'') => open = Some(c),
            (Some(quote), _) if quote == c => open = None,
            _ => return open.is_none() && is_separator(c),
        }
        false
    };
    text.split(splits_at).map(str::trim).filter(|piece| !piece.is_empty())
}

/// The selectors in a string with commas.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    split_unquoted(text, |c| c == ',')
}

/// The words of a selector, still quoted. `cu >= 40` is one word.
fn split_terms(text: &str) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    for piece in split_unquoted(text, char::is_whitespace) {
        match words.last_mut() {
            Some(last) if last.ends_with(SIGNS) || piece.starts_with(SIGNS) => last.push_str(piece),
            _ => words.push(piece.to_owned()),
        }
    }
    words
}

/// Removes quotes as a shell does, or returns `None` if one is left open.
fn unquote(word: &str) -> Option<String> {
    let (mut plain, mut rest) = (String::new(), word);
    while let Some(start) = rest.find(['"', '\'']) {
        let (inside, after) = rest[start + 1..].split_once(&rest[start..=start])?;
        plain.extend([&rest[..start], inside]);
        rest = after;
    }
    Some(plain + rest)
}

/// The inverse of [`unquote`].
pub fn quote(value: &str) -> String {
    if value.chars().all(|c| c.is_alphanumeric() || "-_.*?".contains(c)) {
        value.to_owned()
    } else {
        format!("\"{}\"", value.replace('"', "\"'\"'\""))
    }
}

/// The value of `driver=`, or an item of `skip-drivers`: a driver's name, or a glob on its
/// library's file name.
#[derive(Clone, Debug, PartialEq)]
pub struct DriverPattern(String);

impl DriverPattern {
    /// `value` is in lower case and without quotes.
    pub fn new(value: String) -> Result<Self, ParseError> {
        if value.is_empty() || value.len() > 255 {
            let error = ParseError::new("a driver needs a name");
            return Err(error.with_hint("write it like `driver=rocm`"));
        }
        if value.contains(['*', '?', '.']) {
            return Ok(Self(value));
        }
        let unknown = ParseError::new(format!("unknown driver {}", quoted(&value)));
        let names = Family::ALL.map(Family::name).into_iter().chain(["mesa", "cuda"]);
        match closest(&value, names) {
            Some("mesa") => Err(ParseError::new("Mesa has two drivers")
                .with_hint("did you mean `rusticl` or `clover`?")),
            Some("cuda") => Err(unknown.meaning("nvidia")),
            Some(family) if family != value => Err(unknown.meaning(family)),
            _ => Ok(Self(value)),
        }
    }

    /// Whether it names this driver. `None` while it is unknown which of AMD's two runtimes that
    /// is.
    pub fn matches(&self, driver: &Driver) -> Option<bool> {
        match Family::named(&self.0) {
            Some(Family::Amd) => Some(driver.is_amd()),
            Some(Family::Rocm | Family::AmdgpuPro) if driver.is(Family::Amd) => None,
            _ => Some(self.0 == driver.name() || self.matches_file(driver.file_name())),
        }
    }

    /// Whether the glob matches a file name, where `libpocl.so.2.10.0` is also `libpocl.so.2` and
    /// `libpocl.so`.
    fn matches_file(&self, file: &str) -> bool {
        let (glob, file) = (WildMatch::new(&self.0), file.to_lowercase());
        let mut shorter = file.match_indices('.').map(|(dot, _)| &file[..dot]);
        glob.matches(&file) || shorter.any(|name| glob.matches(name))
    }
}

/// Parses an item of `skip-drivers`, where `driver=` is allowed but not needed.
impl FromStr for DriverPattern {
    type Err = ParseError;

    fn from_str(item: &str) -> Result<Self, ParseError> {
        let item = item.to_lowercase();
        let value = unquote(item.strip_prefix("driver=").unwrap_or(&item));
        Self::new(value.ok_or(ParseError::new("a quote is not closed"))?)
    }
}

impl fmt::Display for DriverPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&quote(&self.0))
    }
}
