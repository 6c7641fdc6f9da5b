//! Sleeps until another job lets go of a lock. The kernel wakes us, so waiting costs nothing.

use std::collections::BTreeSet;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use super::locks::Obstacle;
use crate::system::files;

/// How often to look at a lock for which we could not start a thread.
const POLL: Duration = Duration::from_millis(25);

pub struct Watch {
    /// A thread waits for each of these files, as `flock` can wait for only one.
    watched: BTreeSet<String>,
    sender: Sender<String>,
    released: Receiver<String>,
}

impl Watch {
    pub fn new() -> Self {
        let (sender, released) = channel();
        Self { watched: BTreeSet::new(), sender, released }
    }

    /// Returns when one of the obstacles may be gone, or after `limit`.
    pub fn wait(&mut self, obstacles: Vec<Obstacle>, mut limit: Duration) {
        for obstacle in obstacles {
            if !self.watched.contains(&obstacle.name) && self.start(obstacle).is_err() {
                limit = limit.min(POLL);
            }
        }
        let first = self.released.recv_timeout(limit);
        for name in first.into_iter().chain(self.released.try_iter()) {
            self.watched.remove(&name);
        }
    }

    fn start(&mut self, Obstacle { name, file, sharing }: Obstacle) -> std::io::Result<()> {
        let (sender, own_name) = (self.sender.clone(), name.clone());
        thread::Builder::new().stack_size(64 * 1024).spawn(move || {
            if files::lock(&file, sharing).is_err() {
                thread::sleep(POLL);
            }
            // The queue decides who gets it, so we let go at once.
            drop(file);
            let _ = sender.send(own_name);
        })?;
        self.watched.insert(name);
        Ok(())
    }
}
