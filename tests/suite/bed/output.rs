//! Runs a program with a time limit, and checks what it printed.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use serde_json::Value;

#[derive(Debug)]
pub struct Output {
    /// As a shell gives it: 128 plus the signal, for a program that was killed.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub trait Run {
    fn run(&mut self) -> Output;
}

impl Run for Command {
    fn run(&mut self) -> Output {
        // SAFETY: alarm is safe after a fork. It outlives the exec, and turns a hang into a failure.
        unsafe {
            self.pre_exec(|| {
                libc::alarm(300);
                Ok(())
            })
        };
        let output = loop {
            match self.output() {
                // Another test's child may still hold a file that we have just written.
                Err(error) if error.raw_os_error() == Some(libc::ETXTBSY) => {
                    std::thread::yield_now()
                }
                other => {
                    break other.unwrap_or_else(|error| {
                        panic!("{:?}: {error}; scripts/test installs it", self.get_program())
                    });
                }
            }
        };
        let stderr = String::from_utf8_lossy(&output.stderr);
        super::execution::stop_if_lacking(&stderr);
        Output {
            code: output.status.code().unwrap_or_else(|| 128 + output.status.signal().unwrap()),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: stderr.into(),
        }
    }
}

impl Output {
    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn quiet(self) -> Self {
        assert_eq!(self.stderr, "");
        self
    }

    /// Standard error is one short, printable line with all of these in it.
    #[track_caller]
    pub fn warns(self, parts: &[&str]) -> Self {
        let line = self.stderr.strip_suffix('\n').unwrap_or_else(|| panic!("no warning: {self:?}"));
        assert!(line.len() < 400 && !line.contains(char::is_control), "{line}");
        for part in parts {
            assert!(line.contains(part), "{part:?} is not in {line:?}");
        }
        self
    }

    /// The output has all of these in it, however its lines are wrapped.
    #[track_caller]
    pub fn says(self, parts: &[&str]) -> Self {
        let text = [&self.stdout, &self.stderr]
            .iter()
            .flat_map(|text| text.split_whitespace())
            .collect::<Vec<_>>()
            .join(" ");
        for part in parts {
            assert!(text.contains(part), "{part:?} is not in:\n{}{}", self.stdout, self.stderr);
        }
        self
    }

    /// The lines of this API in `doctor`'s table end like these, one for each device.
    #[track_caller]
    pub fn gives(self, api: &str, ends: &[&str]) -> Self {
        let table = self.stdout.lines().skip_while(|line| !line.starts_with("API "));
        let mut lines = table.skip_while(|line| !line.starts_with(api));
        let first = lines.next();
        let mut row: Vec<String> = Vec::new();
        for line in first.into_iter().chain(lines.take_while(|line| line.starts_with(' '))) {
            match line.strip_prefix(&" ".repeat(28)) {
                Some(wrapped) => *row.last_mut().unwrap() += wrapped,
                None => row.push(line.into()),
            }
        }
        let is_right =
            row.len() == ends.len() && row.iter().zip(ends).all(|(line, end)| line.ends_with(end));
        assert!(is_right, "{api} does not get {ends:?}:\n{}{}", self.stdout, self.stderr);
        self
    }

    /// Standard output as one JSON value, or an array of them if there are several.
    #[track_caller]
    pub fn json(&self) -> Value {
        let values: Result<Vec<Value>, _> =
            serde_json::Deserializer::from_str(&self.stdout).into_iter().collect();
        let mut values = values.unwrap_or_else(|error| panic!("{error}: {self:?}"));
        if values.len() == 1 { values.remove(0) } else { values.into() }
    }
}
