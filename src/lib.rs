//! clsteer orders, hides and names OpenCL devices.
pub mod hardware;
pub mod host;
pub mod identity;
pub mod machine;
pub mod rules;
pub mod text;
