//! The implicit Vulkan layer, which hides and orders physical devices.
//!
//! [`layer`] joins the chain of each new instance, and [`select`] says whether the rules apply to it.
//! If they do, [`enumerate`] replaces the functions that list its devices.

pub mod enumerate;
pub mod layer;
pub mod select;
