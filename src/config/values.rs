//! The values of keys other than selectors: APIs, ISA overrides, name templates and drivers.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::error::{Located, ParseError};
use super::matching::Properties;
use super::selector::Selector;
use crate::gpu::Isa;
use crate::sys::text::{closest, file_name, printable, quoted};

/// An API that clsteer can steer. The key `apis` lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    OpenCl,
    Hip,
    Cuda,
    Vulkan,
    OpenGl,
}

pub type Apis = BTreeSet<Api>;

impl Api {
    pub const ALL: [Self; 5] = [Self::OpenCl, Self::Hip, Self::Cuda, Self::Vulkan, Self::OpenGl];

    /// Its name in the configuration.
    pub fn name(self) -> String {
        self.to_string().to_lowercase()
    }

    /// Whether it is Vulkan or OpenGL, where the vendors' environment variables can put a GPU first
    /// but cannot hide the others.
    pub fn is_graphics(self) -> bool {
        matches!(self, Self::Vulkan | Self::OpenGl)
    }

    /// Parses one item of `apis`, which may be `all`.
    pub fn named_by(item: &str) -> Result<Vec<Self>, ParseError> {
        let word = item.trim().to_lowercase();
        if word == "all" {
            return Ok(Self::ALL.to_vec());
        }
        if let Some(api) = Self::ALL.into_iter().find(|api| api.name() == word) {
            return Ok(vec![api]);
        }
        let names = Self::ALL.map(Self::name);
        let error = ParseError::new(format!("unknown API {}", quoted(item.trim())));
        Err(match closest(&word, names.iter().map(String::as_str).chain(["all"])) {
            _ if word == "rocm" => error.meaning("hip"),
            Some(name) => error.meaning(name),
            None => error.with_hint(format!("write `all`, or some of {}", names.join(", "))),
        })
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::OpenCl => "OpenCL",
            Self::Hip => "HIP",
            Self::Cuda => "CUDA",
            Self::Vulkan => "Vulkan",
            Self::OpenGl => "OpenGL",
        })
    }
}

/// The value of `override`.
#[derive(Clone, Debug)]
pub enum Overrides {
    /// Everything is left to AMD's runtime.
    Keep,
    /// The first that matches a GPU counts.
    Rules(Vec<Located<IsaRule>>),
}

/// An item of `override`: `SELECTOR as ISA`.
#[derive(Clone, Debug, PartialEq)]
pub struct IsaRule {
    pub gpus: Selector,
    pub target: IsaTarget,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IsaTarget {
    Native,
    Isa(Isa),
}

impl FromStr for IsaRule {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        // The ISA is the last word, so an `as` within a quoted name does not count.
        let lower = text.to_lowercase();
        let parts = split_last_word(&lower).and_then(|(rest, target)| {
            let (selector, keyword) = split_last_word(rest)?;
            (keyword == "as").then_some((selector, target))
        });
        let Some((selector, target)) = parts else { return Err(not_a_rule(lower.trim())) };
        Ok(Self { gpus: parse_gpu_selector(selector)?, target: target.parse()? })
    }
}

fn split_last_word(text: &str) -> Option<(&str, &str)> {
    text.trim().rsplit_once(char::is_whitespace)
}

fn not_a_rule(text: &str) -> ParseError {
    let error = ParseError::new(format!("{} is not like `SELECTOR as ISA`", quoted(text)));
    if text == "keep" {
        error.with_hint("`keep` stands alone")
    } else if closest(text, ["keep"]).is_some() {
        error.meaning("keep")
    } else if let Ok(target) = text.parse::<IsaTarget>() {
        error.meaning(format!("discrete as {target}"))
    } else {
        error.with_hint("write it like `gfx1031 as gfx1030` or `integrated as native`")
    }
}

/// Parses a selector for `override` or `skip-gpus`, which act before any driver has started.
pub fn parse_gpu_selector(text: &str) -> Result<Selector, ParseError> {
    let selector: Selector = text.parse()?;
    if selector.index().is_some() || selector.is_about_opencl() {
        let cause = format!("{} is not known before AMD's runtime starts", quoted(text.trim()));
        return Err(
            ParseError::new(cause).with_hint("name the GPU by its kind, ISA or PCI address")
        );
    }
    Ok(selector)
}

impl FromStr for IsaTarget {
    type Err = ParseError;

    fn from_str(word: &str) -> Result<Self, ParseError> {
        if word == "native" {
            return Ok(Self::Native);
        }
        if let Some(isa) = word.parse().ok().or(Isa::from_override(word)) {
            return Ok(Self::Isa(isa));
        }
        let error = ParseError::new(format!("{} is not an ISA", quoted(word)));
        Err(match (closest(word, ["native"]), Isa::probably_meant_by(word)) {
            (Some(native), _) => error.meaning(native),
            (None, Some(isa)) => error.meaning(isa),
            (None, None) => error.with_hint("write it like `gfx1030`, `10.3.0` or `native`"),
        })
    }
}

impl fmt::Display for IsaRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} as {}", self.gpus, self.target)
    }
}

impl fmt::Display for IsaTarget {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Native => f.write_str("native"),
            Self::Isa(isa) => isa.fmt(f),
        }
    }
}

/// A template for device names, such as `{model} #2`.
#[derive(Clone, Debug)]
pub struct Template(Vec<TemplatePart>);

impl Template {
    pub fn needs_models(&self) -> bool {
        self.0
            .iter()
            .any(|part| matches!(part, TemplatePart::Field(TemplateField { name: "model", .. })))
    }

    /// The name, or `None` if it needs a property that is unknown.
    pub fn fill(&self, properties: &Properties) -> Option<String> {
        let mut name = String::new();
        for part in &self.0 {
            match part {
                TemplatePart::Text(c) => name.push(*c),
                TemplatePart::Field(field) => name += &(field.value)(properties)?,
            }
        }
        Some(printable(&name))
    }
}

impl FromStr for Template {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.trim().is_empty() || text.len() > 255 {
            return Err(ParseError::new("a name takes 1 to 255 characters, such as \"{model}\""));
        }
        let (mut parts, mut chars) = (Vec::new(), text.chars());
        while let Some(c) = chars.next() {
            let rest = chars.as_str();
            match (c, rest.split_once('}')) {
                // A doubled brace stands for itself.
                ('{' | '}', _) if rest.starts_with(c) => {
                    parts.push(TemplatePart::Text(c));
                    chars.next();
                }
                ('{', Some((field, after))) => {
                    parts.push(TemplatePart::Field(parse_field(&field.trim().to_lowercase())?));
                    chars = after.chars();
                }
                ('{' | '}', _) => {
                    let error = ParseError::new(format!("a lone `{c}` in {}", quoted(text)));
                    return Err(error.with_hint(format!("write `{c}{c}` for a brace")));
                }
                _ => parts.push(TemplatePart::Text(c)),
            }
        }
        Ok(Self(parts))
    }
}

#[derive(Clone, Copy, Debug)]
struct TemplateField {
    name: &'static str,
    value: fn(&Properties) -> Option<String>,
}

const FIELDS: [TemplateField; 6] = [
    TemplateField { name: "name", value: |properties| properties.name.clone() },
    TemplateField { name: "isa", value: |properties| Some(properties.isa?.to_string()) },
    TemplateField { name: "model", value: |properties| properties.model.clone() },
    TemplateField { name: "pci", value: |properties| Some(properties.address?.to_string()) },
    TemplateField { name: "cu", value: |properties| Some(properties.compute_units?.to_string()) },
    TemplateField { name: "index", value: |properties| Some(properties.index?.to_string()) },
];

#[derive(Clone, Debug)]
enum TemplatePart {
    Text(char),
    Field(TemplateField),
}

fn parse_field(name: &str) -> Result<TemplateField, ParseError> {
    if let Some(field) = FIELDS.iter().find(|field| field.name == name) {
        return Ok(*field);
    }
    let names = FIELDS.map(|field| field.name);
    let error = ParseError::new(format!("unknown field {} in a name", quoted(name)));
    Err(match closest(name, names) {
        Some(meant) => error.meaning(format!("{{{meant}}}")),
        None => error.with_hint(format!("there are {{{}}}", names.join("} {"))),
    })
}

/// An OpenCL driver, as rules match it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Driver {
    pub family: Option<Family>,
    pub library: String,
}

impl Driver {
    /// The driver, as far as its library's name tells before it is loaded.
    pub fn for_library(library: &str) -> Self {
        Self::for_platform(library, "")
    }

    pub fn for_platform(library: &str, platform_name: &str) -> Self {
        let (file, platform) = (file_name(library).to_lowercase(), platform_name.to_lowercase());
        let by_platform =
            SIGNATURES.iter().find(|signature| platform.starts_with(signature.platform));
        let by_file = SIGNATURES.iter().find(|signature| file.starts_with(signature.file));
        let mut family = by_platform.or(by_file).map(|signature| signature.family);
        if family == Some(Family::Amd) {
            if library.contains("orca") || library.contains("amdgpu-pro") {
                family = Some(Family::AmdgpuPro);
            } else if library.contains("/rocm") {
                family = Some(Family::Rocm);
            }
        }
        Self { family, library: library.to_owned() }
    }

    /// Its family's name, or else its library's without `lib` and `.so`.
    pub fn name(&self) -> String {
        if let Some(family) = self.family {
            return family.name().to_owned();
        }
        let file = self.file_name().to_lowercase();
        let name = file.strip_prefix("lib").unwrap_or(&file);
        name.split(".so").next().unwrap_or_default().to_owned()
    }

    pub fn file_name(&self) -> &str {
        file_name(&self.library)
    }

    pub fn is(&self, family: Family) -> bool {
        self.family == Some(family)
    }

    /// Whether this is one of AMD's own runtimes.
    pub fn is_amd(&self) -> bool {
        self.may_be_rocm() || self.is(Family::AmdgpuPro)
    }

    /// Whether the driver may find its GPUs through KFD, and so obey an HSA override.
    pub fn may_be_rocm(&self) -> bool {
        self.is(Family::Amd) || self.is(Family::Rocm)
    }

    /// How much we prefer the driver. Lower is better: vendors' own runtimes, rusticl, the rest,
    /// Clover.
    pub fn rank(&self) -> u8 {
        match self.family {
            Some(Family::Rusticl) => 1,
            Some(Family::Pocl | Family::Oclgrind) | None => 2,
            Some(Family::Clover) => 3,
            Some(_) => 0,
        }
    }

    /// Orders drivers by preference, and never by the order in which they were found.
    pub fn preference(&self) -> impl Ord + '_ {
        (self.rank(), self.is(Family::AmdgpuPro), self.file_name(), &self.library)
    }
}

/// The OpenCL drivers that rules know by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// One of the next two, which share a file name, while nothing tells which.
    Amd,
    Rocm,
    AmdgpuPro,
    Nvidia,
    Intel,
    Arm,
    Rusticl,
    Clover,
    Pocl,
    Oclgrind,
}

impl Family {
    pub const ALL: [Self; 10] = [
        Self::Amd,
        Self::Rocm,
        Self::AmdgpuPro,
        Self::Nvidia,
        Self::Intel,
        Self::Arm,
        Self::Rusticl,
        Self::Clover,
        Self::Pocl,
        Self::Oclgrind,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Amd => "amd",
            Self::Rocm => "rocm",
            Self::AmdgpuPro => "amdgpu-pro",
            Self::Nvidia => "nvidia",
            Self::Intel => "intel",
            Self::Arm => "arm",
            Self::Rusticl => "rusticl",
            Self::Clover => "clover",
            Self::Pocl => "pocl",
            Self::Oclgrind => "oclgrind",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|family| family.name() == name)
    }
}

/// How a family is recognised: by the start of its library's file name or of its platform's name,
/// in lower case.
struct Signature {
    family: Family,
    file: &'static str,
    platform: &'static str,
}

const SIGNATURES: [Signature; 9] = [
    Signature {
        family: Family::Amd,
        file: "libamdocl",
        platform: "amd accelerated parallel processing",
    },
    Signature { family: Family::Nvidia, file: "libnvidia-opencl", platform: "nvidia cuda" },
    Signature { family: Family::Intel, file: "libigdrcl", platform: "intel(r)" },
    Signature { family: Family::Intel, file: "libintelocl", platform: "intel(r)" },
    Signature { family: Family::Arm, file: "libmali", platform: "arm platform" },
    Signature { family: Family::Rusticl, file: "librusticl", platform: "rusticl" },
    Signature { family: Family::Clover, file: "libmesaopencl", platform: "clover" },
    Signature { family: Family::Pocl, file: "libpocl", platform: "portable computing language" },
    Signature { family: Family::Oclgrind, file: "liboclgrind", platform: "oclgrind" },
];
