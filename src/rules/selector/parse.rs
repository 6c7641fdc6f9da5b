//! Text to selector. An error is one short sentence, with the likely fix.

use super::{
    COMPARISONS, Comparison, DriverPattern, KEYWORDS, MEMORY_UNITS, Selector, Term, Test, words,
};
use crate::identity::{Driver, VENDORS};
use crate::machine::{Isa, PciAddress, PciId, Uuid};
use crate::text::{closest, hex, is_decimal, quoted};

const KEYS: [&str; 9] =
    ["name", "vendor", "driver", "cu", "min-cu", "max-cu", "memory", "min-memory", "max-memory"];

impl Selector {
    pub fn parse(text: &str) -> Result<Self, String> {
        // Text from a web page has no-break spaces.
        let pasted = text.replace('\u{a0}', " ");
        let (mut terms, mut nots) = (Vec::new(), 0_usize);
        for word in words::split_terms(&pasted.to_lowercase()) {
            if word == "not" {
                nots += 1;
                continue;
            }
            let word = words::unquote(&word)
                .ok_or_else(|| format!("a quote is not closed in {}", quoted(text)))?;
            let test = parse_test(&word).map_err(|error| with_model_hint(error, text))?;
            terms.push(Term { negated: std::mem::take(&mut nots) % 2 == 1, test });
        }
        if nots > 0 {
            Err("`not` needs a term after it, as in `not integrated`".into())
        } else if terms.is_empty() {
            Err("a selector is empty; `all` matches every device".into())
        } else {
            Ok(Self(terms))
        }
    }
}

/// A word that resembles no term is most likely part of a model's name.
fn with_model_hint(error: String, selector: &str) -> String {
    if error.contains(';') {
        return error;
    }
    let name = selector.rsplit_once('=').map_or(selector, |(_, name)| name);
    format!("{error}; did you mean {}?", quoted(&format!("name={}", words::quote(name.trim()))))
}

fn parse_test(word: &str) -> Result<Test, String> {
    if let Some(sign) = word.find(['=', '<', '>']) {
        return parse_comparison(&word[..sign], &word[sign..]);
    }
    let keyword =
        KEYWORDS.iter().find(|(name, _)| *name == word).map(|&(_, keyword)| Test::Is(keyword));
    keyword
        .or_else(|| PciAddress::parse(word).map(Test::Address))
        .or_else(|| PciId::parse(word).map(Test::Id))
        .or_else(|| Uuid::parse(word).map(Test::Uuid))
        .or_else(|| word.parse().ok().filter(|_| is_decimal(word)).map(Test::Index))
        .or_else(|| parse_isa(word))
        .or_else(|| parse_serial(word))
        .ok_or_else(|| format!("unknown selector {}{}", quoted(word), hint(word)))
}

fn parse_isa(word: &str) -> Option<Test> {
    let rest = word.strip_prefix("gfx")?;
    let is_glob = rest.contains(['*', '?'])
        && rest.chars().all(|c| c.is_ascii_hexdigit() || "*?".contains(c));
    // A name pasted from clinfo may have features, which say nothing about the chip.
    let isa = if is_glob { word.to_owned() } else { Isa::parse(word)?.to_string() };
    Some(Test::Isa(isa))
}

fn parse_serial(word: &str) -> Option<Test> {
    let digits = word.strip_prefix("gpu-")?.replace('-', "");
    (hex::<u128>(&digits).is_some() && digits.len() <= 32).then_some(Test::Serial(digits))
}

fn hint(word: &str) -> String {
    let keywords = KEYWORDS.iter().map(|(name, _)| *name).chain(["not"]);
    if VENDORS.iter().any(|(name, ..)| *name == word) {
        format!("; did you mean `vendor={word}`?")
    } else if Driver::FAMILIES.contains(&word) {
        format!("; did you mean `driver={word}`?")
    } else if matches!(word, "and" | "or") {
        "; a space means \"and\", a comma \"or\"".into()
    } else if word.starts_with(['!', '-']) {
        "; the opposite of a term is `not TERM`".into()
    } else if let Some(keyword) = closest(word, keywords) {
        format!("; did you mean `{keyword}`?")
    } else if word
        .split_once('.')
        .is_some_and(|(platform, nth)| is_decimal(platform) && is_decimal(nth))
    {
        "; that is a position, and a selector takes the # column of `clsteer list`".into()
    } else if word.starts_with("gfx") {
        "; an ISA is like `gfx1036` or `gfx103*`".into()
    } else if word.starts_with("gpu-") {
        "; hexadecimal digits follow `GPU-`".into()
    } else if word.contains(':') || word.starts_with("pci-") {
        "; a PCI address is like `0000:03:00.0`, a PCI id like `1002:744c`".into()
    } else {
        String::new()
    }
}

fn parse_comparison(key: &str, rest: &str) -> Result<Test, String> {
    let split =
        |&(sign, comparison): &(&str, Comparison)| Some((comparison, rest.strip_prefix(sign)?));
    let (sign, value) = COMPARISONS.iter().find_map(split).unwrap_or((Comparison::Equal, rest));
    let key = key.replace('_', "-");
    if !KEYS.contains(&key.as_str()) {
        let known = match key.as_str() {
            "model" => Some("name"),
            "mem" | "vram" => Some("memory"),
            _ => closest(&key, KEYS),
        };
        let hint = known
            .map_or("there are name=, vendor=, driver=, cu= and memory=".into(), |key| {
                format!("did you mean `{key}=`?")
            });
        return Err(format!("unknown selector key {}; {hint}", quoted(&key)));
    }
    if sign != Comparison::Equal && key != "cu" && key != "memory" {
        return Err(format!("`{key}` cannot be compared; write `{key}=`"));
    }
    if value.is_empty() || value.len() > 255 {
        return Err(format!("`{key}` has no usable value; it takes 1 to 255 characters"));
    }
    let (sign, key) = match key.split_once('-') {
        Some(("min", key)) => (Comparison::AtLeast, key),
        Some((_, key)) => (Comparison::AtMost, key),
        None => (sign, key.as_str()),
    };
    let not_a = |what: &str, example: &str| {
        format!("{} is not {what}; write it like `{example}`", quoted(value))
    };
    match key {
        "name" => Ok(Test::Name(value.to_owned())),
        "vendor" => parse_vendor(value),
        "driver" => DriverPattern::parse(value.to_owned()).map(Test::Driver),
        "cu" => value
            .parse()
            .map(|units| Test::ComputeUnits(sign, units))
            .map_err(|_| not_a("a count", "cu=40")),
        _ => parse_size(value)
            .map(|bytes| Test::Memory(sign, bytes))
            .ok_or_else(|| not_a("a size", "min-memory=4G")),
    }
}

fn parse_vendor(value: &str) -> Result<Test, String> {
    match closest(value, VENDORS.iter().map(|(name, ..)| *name)) {
        Some(vendor) if vendor != value => {
            Err(format!("unknown vendor {}; did you mean `{vendor}`?", quoted(value)))
        }
        _ => Ok(Test::Vendor(value.to_owned())),
    }
}

/// Takes `4g`, `4gb`, `1.5gib` or bytes. Below a MiB, the unit was surely forgotten.
fn parse_size(value: &str) -> Option<u64> {
    let value = value.strip_suffix("ib").or(value.strip_suffix('b')).unwrap_or(value);
    let (number, shift) =
        MEMORY_UNITS.iter().find_map(|(unit, shift)| Some((value.strip_suffix(unit)?, shift)))?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits =
        format!("{whole}{fraction}").parse::<u64>().ok().filter(|_| fraction.len() < 10)?;
    let bytes = (u128::from(digits) << shift) / 10_u128.pow(fraction.len() as u32);
    (1 << 20..1 << 60).contains(&bytes).then_some(bytes as u64)
}
