//! The values of the `apis` key.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::mistake::Mistake;
use crate::host::text::{closest, quoted};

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

    /// As the configuration has it.
    pub fn name(self) -> String {
        self.to_string().to_lowercase()
    }

    /// The vendors' variables can put a GPU first in it, but cannot hide the others.
    pub fn is_graphics(self) -> bool {
        matches!(self, Self::Vulkan | Self::OpenGl)
    }

    /// Those that one item of the list stands for.
    pub fn named_by(item: &str) -> Result<Vec<Self>, Mistake> {
        let word = item.trim().to_lowercase();
        if word == "all" {
            return Ok(Self::ALL.to_vec());
        }
        if let Some(api) = Self::ALL.into_iter().find(|api| api.name() == word) {
            return Ok(vec![api]);
        }
        let names = Self::ALL.map(Self::name);
        let mistake = Mistake::new(format!("unknown API {}", quoted(item.trim())));
        Err(match closest(&word, names.iter().map(String::as_str).chain(["all"])) {
            _ if word == "rocm" => mistake.meaning("hip"),
            Some(name) => mistake.meaning(name),
            None => mistake.with_hint(format!("write `all`, or some of {}", names.join(", "))),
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
