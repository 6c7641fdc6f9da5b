//! What follows `driver=`, and the items of `skip-drivers`.

use std::fmt;

use wildmatch::WildMatch;

use super::words;
use crate::identity::Driver;
use crate::text::{closest, quoted};

/// A driver family, or a glob on the library's file name.
#[derive(Clone, Debug, PartialEq)]
pub struct DriverPattern(String);

impl DriverPattern {
    /// Parses an item of `skip-drivers`, where `driver=` is allowed but not needed.
    pub fn parse_item(item: &str) -> Result<Self, String> {
        let item = item.to_lowercase();
        let value = words::unquote(item.strip_prefix("driver=").unwrap_or(&item));
        Self::parse(value.ok_or("a quote is not closed")?)
    }

    pub(super) fn parse(value: String) -> Result<Self, String> {
        let is_glob = value.contains(['*', '?', '.']);
        match closest(&value, Driver::FAMILIES.into_iter().chain(["mesa", "cuda"])) {
            _ if value.is_empty() || value.len() > 255 => {
                Err("a driver needs a name, such as `rocm`".into())
            }
            Some("mesa") if !is_glob => {
                Err("Mesa has two drivers; did you mean `rusticl` or `clover`?".into())
            }
            Some("cuda") if !is_glob => {
                Err(format!("unknown driver {}; did you mean `nvidia`?", quoted(&value)))
            }
            Some(family) if family != value && !is_glob => {
                Err(format!("unknown driver {}; did you mean `{family}`?", quoted(&value)))
            }
            _ => Ok(Self(value)),
        }
    }

    /// `None` while it is unknown which of AMD's two runtimes the driver is.
    pub fn matches(&self, driver: &Driver) -> Option<bool> {
        match self.0.as_str() {
            "amd" => Some(driver.is_amd()),
            "rocm" | "amdgpu-pro" if driver.family == "amd" => None,
            family if family == driver.family => Some(true),
            glob => {
                let (glob, file) = (WildMatch::new(glob), driver.file_name().to_lowercase());
                // libpocl.so.2.10.0 is also libpocl.so.2 and libpocl.so.
                let mut shorter = file.match_indices('.').map(|(dot, _)| &file[..dot]);
                Some(glob.matches(&file) || shorter.any(|name| glob.matches(name)))
            }
        }
    }
}

impl fmt::Display for DriverPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&words::quote(&self.0))
    }
}
