//! Lays out the table of `list`, with notes under the rows that need them.

use clsteer::host::text::printable;
use console::{Alignment, Style, Term, measure_text_width, pad_str};

use super::output::{WIDTH, wrapped};
use super::rows::Rows;
use crate::job::lease::Leases;
use crate::survey::Listing;

/// When a terminal is too narrow, cells lose these starts, which say least. Only then are the
/// columns of [`ELASTIC`] cut.
const DISPENSABLE: [&str; 6] = ["0000:", "AMD ", "NVIDIA ", "Intel(R) ", "Radeon ", "GeForce "];
const ELASTIC: [&str; 3] = ["MODEL", "NAME", "OPENCL"];
const GAP: &str = "  ";

/// Only a terminal gets colour, and cells that are cut to fit.
#[derive(Clone, Copy)]
pub enum Stream {
    Output,
    Error,
}

/// Its heading, and then a cell for each row.
struct Column(Vec<String>);

pub fn of(listing: &Listing, leases: &Leases, stream: Stream) -> String {
    let (terminal, plain) = match stream {
        Stream::Output => (Term::stdout(), Style::new()),
        Stream::Error => (Term::stderr(), Style::new().for_stderr()),
    };
    let Rows { headings, rows, notes } = Rows::new(listing, leases);
    let mut columns = Vec::new();
    for (nth, heading) in headings.into_iter().enumerate() {
        if rows.iter().any(|row| row.cells[nth].is_some()) {
            let cells = rows.iter().map(|row| printable(row.cells[nth].as_deref().unwrap_or("-")));
            columns.push(Column([heading].into_iter().chain(cells).collect()));
        }
    }
    if terminal.is_term() {
        let width = terminal.size_checked().map_or(WIDTH, |(_, width)| width.into());
        shrink(&mut columns, width.max(WIDTH));
    }
    let widths: Vec<usize> = columns.iter().map(Column::width).collect();
    let line = |nth: usize, style: Style| {
        let cells = columns.iter().zip(&widths);
        let cells = cells.map(|(column, &width)| pad(&column.0[nth], width, None));
        style.apply_to(cells.collect::<Vec<_>>().join(GAP).trim_end()).to_string()
    };

    let mut lines = Vec::from_iter((!rows.is_empty()).then(|| line(0, plain.clone().bold())));
    for (nth, row) in rows.iter().enumerate() {
        let style = if row.is_visible { plain.clone().green() } else { plain.clone().dim() };
        lines.push(line(nth + 1, style));
        for note in &row.notes {
            let note = wrapped(note, "     ", "       ");
            lines.push(plain.clone().yellow().apply_to(note).to_string());
        }
    }
    lines.extend(notes.iter().map(|note| wrapped(note, "", "  ")));
    lines.into_iter().map(|line| line + "\n").collect()
}

impl Column {
    fn width(&self) -> usize {
        self.0.iter().map(|cell| measure_text_width(cell)).max().unwrap_or(0)
    }
}

fn pad(text: &str, width: usize, cut_mark: Option<&str>) -> String {
    pad_str(text, width, Alignment::Left, cut_mark).into_owned()
}

fn shrink(columns: &mut [Column], limit: usize) {
    let excess = |columns: &[Column]| {
        let total: usize = columns.iter().map(|column| column.width() + GAP.len()).sum();
        total.saturating_sub(limit + GAP.len())
    };
    for start in DISPENSABLE {
        if excess(columns) > 0 {
            for cell in columns.iter_mut().flat_map(|column| &mut column.0) {
                *cell = cell.strip_prefix(start).unwrap_or(cell).to_owned();
            }
        }
    }
    let mut widths: Vec<usize> = columns.iter().map(Column::width).collect();
    for _ in 0..excess(columns) {
        let elastic = (0..widths.len()).filter(|&nth| ELASTIC.contains(&&*columns[nth].0[0]));
        match elastic.max_by_key(|&nth| widths[nth]) {
            Some(widest) if widths[widest] > 6 => widths[widest] -= 1,
            _ => break,
        }
    }
    for (column, width) in columns.iter_mut().zip(widths) {
        for cell in column.0.iter_mut().filter(|cell| measure_text_width(cell) > width) {
            *cell = pad(cell, width, Some("~"));
        }
    }
}
