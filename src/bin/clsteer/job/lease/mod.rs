//! Leases, so that jobs which ask for a GPU never share it.
//!
//! All their state is locks on the bytes of one FIFO. So a job writes nothing, and whichever way it
//! ends, it leaves nothing behind.

mod choices;
mod holder;
mod lock_file;
mod queue;

pub use choices::{Choice, choices, for_lease, has_gpus_to_offer};
pub use holder::{Holder, Leases, Waiter};
pub use lock_file::{DEFAULT_DIRECTORY, FILE_NAME, Space, make_file};
pub use queue::{Lease, Nesting, Place};
