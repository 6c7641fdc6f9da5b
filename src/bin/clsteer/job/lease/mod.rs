//! Leases, so that jobs which ask for a GPU never share it.
//!
//! All their state is locks on the bytes of one FIFO. So a job writes nothing, and whichever way it
//! ends, it leaves nothing behind.

mod choices;
mod holder;
mod queue;
mod record;
mod space;
mod unit;

pub use choices::{Choice, choices, for_lease, has_gpus_to_offer};
pub use holder::{Holder, Leases, Waiter};
pub use queue::{Lease, Nesting, Place};
pub use space::{DEFAULT_DIRECTORY, FILE_NAME, Space, make_file};
