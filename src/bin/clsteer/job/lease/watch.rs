//! Sleeps until another job lets go of a lock. The kernel wakes us, so waiting costs nothing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use super::space::Space;
use crate::system::byte_locks;

/// How often to look where the kernel will not wake us.
pub const POLL: Duration = Duration::from_millis(10);

pub struct Watch {
    /// Not the one that holds our locks, which a wait would change.
    space: Arc<Space>,
    /// A thread waits for each of these bytes, as one call can wait for only one.
    watched: BTreeSet<i64>,
    sender: Sender<i64>,
    released: Receiver<i64>,
}

impl Watch {
    pub fn new(space: Space) -> Self {
        let (sender, released) = channel();
        Self { space: space.into(), watched: BTreeSet::new(), sender, released }
    }

    /// Returns when one of these bytes may be free, or after `limit`.
    pub fn wait(&mut self, bytes: &[i64], mut limit: Duration) {
        for &byte in bytes {
            if !self.watched.contains(&byte) && self.start(byte).is_err() {
                limit = limit.min(POLL);
            }
        }
        let first = self.released.recv_timeout(limit);
        for byte in first.into_iter().chain(self.released.try_iter()) {
            self.watched.remove(&byte);
        }
    }

    fn start(&mut self, byte: i64) -> std::io::Result<()> {
        let (space, sender) = (self.space.clone(), self.sender.clone());
        thread::Builder::new().stack_size(64 * 1024).spawn(move || {
            if byte_locks::wait_until_free(&space.file, byte).is_err() {
                thread::sleep(POLL);
            }
            let _ = sender.send(byte);
        })?;
        self.watched.insert(byte);
        Ok(())
    }
}
