//! Locks on bytes of a file. They belong to the open file, and end with its last descriptor.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

pub type Bytes = Range<i64>;

fn request(kind: libc::c_int, bytes: &Bytes) -> libc::flock {
    let (l_type, l_whence) = (kind as libc::c_short, libc::SEEK_SET as libc::c_short);
    libc::flock { l_type, l_whence, l_start: bytes.start, l_len: bytes.end - bytes.start, l_pid: 0 }
}

/// Locks them exclusively, or says that someone else has one of them.
pub fn try_lock(file: &File, bytes: &Bytes) -> io::Result<bool> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&request(libc::F_WRLCK, bytes))) {
        Err(Errno::EAGAIN) => Ok(false),
        other => Ok(other.map(|_| true)?),
    }
}

pub fn unlock(file: impl AsFd, bytes: &Bytes) -> io::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&request(libc::F_UNLCK, bytes)))?;
    Ok(())
}

/// The whole extent of some exclusive lock that another open file has on one of these bytes.
pub fn find(file: &File, bytes: &Bytes) -> io::Result<Option<Bytes>> {
    if bytes.is_empty() {
        return Ok(None);
    }
    let mut lock = request(libc::F_RDLCK, bytes);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock))?;
    // A length of 0 has no end.
    let end = if lock.l_len == 0 { i64::MAX } else { lock.l_start.saturating_add(lock.l_len) };
    Ok((libc::c_int::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_start..end))
}

/// Sleeps until this byte has no exclusive lock. For an instant it then has a shared one of ours.
pub fn wait_until_free(file: &File, byte: i64) -> io::Result<()> {
    let bytes = byte..byte + 1;
    fcntl(file, FcntlArg::F_OFD_SETLKW(&request(libc::F_RDLCK, &bytes)))?;
    unlock(file, &bytes)
}
