//! Sleeps until another job lets go of a lock, or ends. The kernel wakes us, so waiting costs nothing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use super::mark::Mark;
use super::space::Space;
use crate::system::{byte_locks, marks};

/// How often to look where the kernel will not wake us.
pub const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    LockedByte(i64),
    Orphan(Mark),
}

pub struct Watch {
    /// Not the one that holds our locks, which a wait would change.
    space: Arc<Space>,
    /// A thread waits for each, as one call can wait for only one.
    watched: BTreeSet<Obstacle>,
    sender: Sender<Obstacle>,
    gone: Receiver<Obstacle>,
}

impl Watch {
    pub fn new(space: Space) -> Self {
        let (sender, gone) = channel();
        Self { space: space.into(), watched: BTreeSet::new(), sender, gone }
    }

    /// Returns the obstacles that may be gone, as soon as there is one or after `limit`.
    pub fn wait(&mut self, obstacles: &[Obstacle], mut limit: Duration) -> Vec<Obstacle> {
        let mut gone = Vec::new();
        for &obstacle in obstacles {
            if !self.watched.contains(&obstacle) && self.start(obstacle).is_err() {
                limit = limit.min(POLL);
                gone.push(obstacle);
            }
        }
        gone.extend(self.gone.recv_timeout(limit).into_iter().chain(self.gone.try_iter()));
        self.watched.retain(|obstacle| !gone.contains(obstacle));
        gone
    }

    fn start(&mut self, obstacle: Obstacle) -> std::io::Result<()> {
        let (space, sender) = (self.space.clone(), self.sender.clone());
        thread::Builder::new().stack_size(64 * 1024).spawn(move || {
            match obstacle {
                Obstacle::LockedByte(byte) => byte_locks::wait_until_free(&space.file, byte)
                    .unwrap_or_else(|_| thread::sleep(POLL)),
                Obstacle::Orphan(mark) => marks::outlive(mark.0),
            }
            let _ = sender.send(obstacle);
        })?;
        self.watched.insert(obstacle);
        Ok(())
    }
}
