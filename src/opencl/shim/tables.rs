//! What the hooks of each table need, by the table's number. Reading it takes no lock.

use std::sync::OnceLock;

use once_cell::race::OnceBox;

use super::served::ServedTable;
use crate::host::latest::Latest;
use crate::opencl::ffi::DriverFunctions;
use crate::opencl::ffi::sys::GetGlContextInfo;

pub const MOST_TABLES: usize = 24;

pub struct HookedTable {
    /// Set before the hooks are put into the table.
    driver: OnceLock<DriverFunctions>,
    /// What the driver gives for `clGetGLContextInfoKHR` by name.
    pub gl_info_by_name: OnceBox<GetGlContextInfo>,
    served: Latest<ServedTable>,
}

pub static TABLES: [HookedTable; MOST_TABLES] = [const {
    HookedTable { driver: OnceLock::new(), gl_info_by_name: OnceBox::new(), served: Latest::new() }
}; MOST_TABLES];

/// Takes a free number for the table of a driver with these functions.
pub fn reserve(driver: DriverFunctions) -> Option<usize> {
    TABLES.iter().position(|table| table.driver.set(driver).is_ok())
}

/// Sends every hook to the registry again, for a new view.
pub fn unpublish_all() {
    for table in &TABLES {
        table.served.clear();
    }
}

impl HookedTable {
    pub fn driver(&self) -> &DriverFunctions {
        self.driver.get().expect("hooks are handed out only for a reserved number")
    }

    /// Lets the table's hooks answer without the registry.
    pub fn publish(&self, served: &'static ServedTable) {
        self.served.set(served);
    }

    pub fn published(&self) -> Option<&'static ServedTable> {
        self.served.get()
    }
}
