//! Whether every user can read the system's rules. Root always can, and so would not notice.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use clsteer::config::{self, Mistake, Origin, Problem, Rules};

use crate::system::shell::quote;

const READ: u32 = 0o004;
const ENTER: u32 = 0o001;

/// One problem for each file or directory that we can read, and other users cannot.
pub fn closed_to_other_users(rules: &Rules) -> Vec<Problem> {
    if rules.lost_pin.is_some() {
        return Vec::new();
    }
    let main = Path::new(config::SYSTEM_FILE);
    let mut needs =
        vec![(main.with_file_name(""), ENTER), (main.with_extension("d"), READ | ENTER)];
    needs.extend(config::system_files(main).into_iter().map(|file| (file, READ)));
    needs.retain(|(path, rights)| {
        path.metadata().is_ok_and(|found| found.mode() & rights != *rights)
    });
    let problem = |path: &Path| {
        let mistake = Mistake::new("other users cannot read it, so their programs get no device");
        let hint = format!("run `sudo chmod a+rX {}`", quote(path));
        Problem::new(Origin::File(path.into()), mistake.with_hint(hint))
    };
    needs.iter().map(|(path, _)| problem(path)).collect()
}
