//! Whether this system's logins call `clsteer env --login`.

use std::path::Path;

/// The name sorts last, so that we know of the variables that the other scripts set.
pub const PROFILE_SCRIPT: &str = "/etc/profile.d/zz-clsteer.sh";

pub fn are_set_up() -> bool {
    Path::new(PROFILE_SCRIPT).exists()
}
