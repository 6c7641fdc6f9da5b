//! Takes the steps of an installation.

use clsteer::host::Variables;

use super::getting_ahead;
use super::layout::Layout;
use super::step::Step;
use crate::failure::{Failure, Result};
use crate::survey::unfinished_install;
use crate::survey::vendor_order;
use crate::system::{atomic, files};

pub struct Installer<'a> {
    pub layout: &'a Layout,
    pub variables: &'a Variables,
    /// Is told of each step that has been taken.
    pub report: &'a dyn Fn(&Step) -> Result,
}

impl Installer<'_> {
    pub fn take(&self, step: &Step) -> Result {
        step.take(self.variables)?;
        (self.report)(step)
    }

    /// Takes the steps of `setting_up::plan`. From the record on, a marker says that more are to come.
    pub fn install(&self, steps: &[Step], exclusive: bool) -> Result {
        let Layout { marker, record, .. } = self.layout;
        let mut is_marked = false;
        for step in steps {
            if !is_marked && step.changes_something() && files::is_there(record) {
                atomic::write(marker, unfinished_install::marker_text(exclusive), 0o644)
                    .map_err(Failure::io("write", marker))?;
                is_marked = true;
            }
            match step {
                Step::GetAheadOf(_) => self.get_ahead()?,
                _ => self.take(step)?,
            }
        }
        Step::remove(marker).map_or(Ok(()), |step| step.take(self.variables))
    }

    fn get_ahead(&self) -> Result {
        let ahead = || vendor_order::ahead_of_us(&self.layout.vendors);
        for way in getting_ahead::ways(self.layout) {
            let files = ahead();
            if files.is_empty() {
                break;
            }
            let take_all = |steps: Vec<Step>| steps.iter().try_for_each(|step| self.take(step));
            // The installation works as it is, and the next way may not need what this one lacked.
            if let Err(failure) = way(self.layout, &files).and_then(take_all) {
                self.take(&Step::Tell(failure.lines.join("; ")))?;
            }
        }
        ahead().iter().try_for_each(|file| {
            self.take(&Step::Tell(format!(
                "Khronos' and NVIDIA's loaders still read {} before clsteer, which is too late for \
                 `override` and `skip-gpus`; under those, use `clsteer run`",
                file.display()
            )))
        })
    }
}
