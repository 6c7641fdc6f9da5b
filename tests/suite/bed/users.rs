//! A user namespace with many users, for a sandbox whose programs change theirs.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::is_root;

/// The namespace lasts as long as this process, which waits for its input to end.
pub struct ManyUsers(Child);

impl ManyUsers {
    pub fn new() -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(if is_root() { &["--user"][..] } else { &["--map-auto", "--map-root-user"] });
        unshare.args(["sh", "-c", "echo; exec cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = unshare.spawn().unwrap();
        let ready = BufReader::new(child.stdout.as_mut().unwrap()).lines().next();
        assert!(ready.is_some(), "this test needs a range in /etc/subuid");
        for map in ["uid_map", "gid_map"].iter().filter(|_| is_root()) {
            std::fs::write(format!("/proc/{}/{map}", child.id()), "0 0 65536").unwrap();
        }
        Self(child)
    }

    pub fn process(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for ManyUsers {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
