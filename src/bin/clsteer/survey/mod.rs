//! Finds out what this machine has, without ever loading a driver into the command itself.

mod answer;
pub mod assignments;
mod experiment;
pub mod flatpaks;
mod host;
mod installed;
pub mod launchers;
mod listing;
pub mod logins;
mod machine_file;
mod prober;
mod runtimes;
pub mod set_aside;
mod setup;
mod sources;
mod stand_ins;
mod suspects;
mod take;
mod thorough;
mod trial;
pub mod unfinished_install;
pub mod vendor_order;

pub use answer::{Answer, State};
pub use host::{Host, installed_apis};
pub use listing::{ListedGpu, Listing};
pub use machine_file::Survey;
pub use prober::Prober;
pub use runtimes::{ask_cuda_for_its_order, ask_rocr_for_its_age, ask_runtimes};
pub use setup::{Conflict, DeadPath, DeviceNode, Entry, Setup};
pub use sources::{Sources, conda_prefix};
pub use stand_ins::with_stand_ins;
pub use take::{add_conflict, of, of_kernel};
pub use thorough::thorough;
pub use trial::{Trial, Tweak};
