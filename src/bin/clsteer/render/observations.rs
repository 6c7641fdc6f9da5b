//! What a program got from each API.

use super::output::wrapped;
use crate::doctor::{Subject, joined};
use crate::survey::{Observation, SeenDevice};

const MOST_DEVICES: usize = 8;

pub fn text(subject: &Subject) -> String {
    rows(subject) + &left_out(subject)
}

fn left_out(Subject { left_out, .. }: &Subject) -> String {
    if left_out.is_empty() {
        return String::new();
    }
    let text = format!(
        "What a program got from {} is left out, as the report was made under other rules. Name \
         their file in CLSTEER_CONFIG.",
        joined(left_out)
    );
    wrapped(&text, "", "") + "\n\n"
}

fn rows(subject: &Subject) -> String {
    if subject.observations().is_empty() {
        return String::new();
    }
    let row = |observation: &Observation| {
        let label = format!("  {:8}", format!("{}:", observation.api));
        wrapped(&devices(observation), &label, "          ") + "\n"
    };
    let rows: String = subject.observations().iter().map(row).collect();
    format!("A program that starts now gets:\n{rows}\n")
}

fn devices(observation @ Observation { now, .. }: &Observation) -> String {
    let mut names: Vec<String> = now.devices.iter().take(MOST_DEVICES).map(name).collect();
    if now.devices.len() > MOST_DEVICES {
        names.push(format!("and {} more", now.devices.len() - MOST_DEVICES));
    }
    let text = match (now.state.has_failed(), now.has_gpu(), names.join(", ")) {
        (true, ..) => "it fails to start".into(),
        (_, true, names) => names,
        (_, false, names) if names.is_empty() => "no GPU".into(),
        (_, false, names) => format!("no GPU, only {names}"),
    };
    if observation.is_reasoned() {
        text + " (not installed; reasoned from the kernel's GPUs)"
    } else {
        text
    }
}

fn name(device: &SeenDevice) -> String {
    match (device.address, device.isa) {
        (Some(address), Some(isa)) => format!("{address} as {isa}"),
        (Some(address), None) => address.to_string(),
        (None, _) => device.name.clone(),
    }
}
