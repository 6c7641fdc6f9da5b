//! `doctor`'s findings as text.

use console::style;

use super::output::wrapped;
use crate::doctor::{Finding, Severity};

pub fn text(finding: &Finding) -> String {
    let label = match finding.severity {
        Severity::Problem => style("Problem: ").red().bold(),
        Severity::Note => style("Note: ").yellow().bold(),
    };
    let full_stop = if finding.cause.ends_with(['.', '?']) { "" } else { "." };
    let cause = format!("{}{full_stop}", finding.cause);
    // The wrapping must leave room for the label, but not count its colour codes.
    let room = " ".repeat(console::measure_text_width(&label.to_string()));
    let mut text = format!("{label}{}\n", wrapped(&cause, &room, "  ").trim_start());
    for line in &finding.fix {
        text += &match line.strip_prefix("# ") {
            Some(comment) => wrapped(comment, "    # ", "    # ") + "\n",
            None => format!("    {}\n", style(line).bold()),
        };
    }
    text + "\n"
}
