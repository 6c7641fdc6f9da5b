//! The program that `run` starts, and the environment that steers it or a login.

mod delivery;
pub mod flatpak;
mod indexes;
pub mod lease;
mod loader;
pub mod login;
mod outlook;
mod private_copy;
mod rank;
pub mod service;
mod stored_pin;
mod vulkan;

pub use delivery::{Delivery, closed};
pub use outlook::Outlook;
pub use rank::local_rank;
