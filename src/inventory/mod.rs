//! The machine's GPUs as the kernel knows them, with no driver loaded.
//!
//! [`Hardware`] is what sysfs and procfs say, file by file. [`Gpu::all`] merges that into GPUs.
//! Whatever is missing or odd is left unknown.

#![forbid(unsafe_code)]

mod chips;
mod families;
mod gpu;
mod hardware;
pub mod id_files;
mod ids;
mod isa;
pub mod kfd;
mod kind;
pub mod models;
pub mod nvidia;
mod pci;
mod read;
mod sysfs;
mod vendor;

pub use chips::{Board, Chip};
pub use families::{Fit, Lack};
pub use gpu::{Gpu, addresses};
pub use hardware::{Access, Hardware, KfdNode, ModelName, NvidiaGpu, PciDevice};
pub use ids::{Misspelt, PciAddress, PciId, RenderNode, Topology, UniqueId, Uuid};
pub use isa::Isa;
pub use kind::Kind;
pub use read::Detail;
pub use sysfs::SystemRoot;
pub use vendor::Vendor;
