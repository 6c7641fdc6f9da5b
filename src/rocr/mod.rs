//! Hooks in ROCr (`libhsa-runtime64`), the runtime beneath AMD's OpenCL and HIP.
//!
//! `HSA_OVERRIDE_GFX_VERSION` applies to every GPU, and one unsupported GPU can fail `hsa_init`.
//! Both happen before any OpenCL call could help. So if we are loaded before ROCr initialises:
//!
//! 1. [`hooks::install`] points its GOT entries for `getenv` and `fopen` at our hooks.
//! 2. Its first `getenv("ROCR_VISIBLE_DEVICES")` makes us compute a [`startup::StartupPlan`].
//! 3. The hooks then give each GPU its own override, and make a skipped GPU look like no GPU.
//! 4. ROCr loads us as a [`tool`], which corrects the GPU lists of HIP and OpenCL; see [`hip`].
//!
//! `stub.c` loads this library into HIP programs that do not use OpenCL.

pub mod hip;
pub mod hooks;
pub mod startup;
pub mod tool;
