//! Leases, so that jobs which ask for a GPU never share it.
//!
//! An inherited `flock` for each GPU is all that keeps jobs apart. Beside those, each job has an
//! entry in the lock directory, which gives the queue its order.

mod choices;
mod entry;
mod holder;
mod locks;
mod nesting;
mod queue;
mod unit;
mod watch;

pub use choices::{Choice, choices, has_gpus_to_offer};
pub use holder::{Holder, Leases, Waiter};
pub use locks::DEFAULT_DIRECTORY;
pub use nesting::Nesting;
pub use queue::{Lease, Place};
