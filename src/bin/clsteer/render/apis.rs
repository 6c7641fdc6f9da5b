//! Each GPU's index in each API, side by side.

use clsteer::config::Api;
use clsteer::plan::{cuda, graphics, rocr};

use super::output::wrapped;
use crate::survey::{ListedGpu, Listing};

/// Empty unless the user has named other APIs than OpenCL.
pub fn table(listing: &Listing) -> String {
    if listing.rules.apis.is_none() || !listing.rules.steers_other_apis() || listing.gpus.is_empty()
    {
        return String::new();
    }
    let mut headings = vec!["GPU".to_owned()];
    headings.extend(listing.rules.steered().map(|api| api.name().to_uppercase()));
    headings.push("BY HAND".into());
    let mut rows = vec![headings];
    rows.extend(listing.gpus.iter().map(|gpu| row(listing, gpu)));

    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let mut text = String::from("\n");
    for row in &rows {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}"));
        text += cells.collect::<Vec<_>>().join("  ").trim_end();
        text += "\n";
    }
    notes(listing).iter().fold(text, |text, note| text + &wrapped(note, "", "  ") + "\n")
}

fn row(listing: &Listing, listed: &ListedGpu) -> Vec<String> {
    let cell = |api: Api| match listing.position(api, listed) {
        Some(_) if api == Api::OpenGl => "preferred".into(),
        Some(index) => index.to_string(),
        None => "-".into(),
    };
    let mut cells = vec![listed.gpu.address.to_string()];
    cells.extend(listing.rules.steered().map(cell));
    cells.push(by_hand(listing, listed));
    cells
}

/// The vendor's own variable that picks this GPU, without clsteer.
fn by_hand(listing: &Listing, ListedGpu { gpu, facts, .. }: &ListedGpu) -> String {
    if listing.outside_the_job(facts).is_some() {
        return "-".into();
    }
    let numbered = rocr::numbered(&listing.view.gpus);
    if let Some(index) = numbered.iter().position(|other| other.address == gpu.address) {
        return format!("{}={index}", rocr::VISIBLE_DEVICES);
    }
    match (gpu.is_nvidias_own(), facts.uuid) {
        (true, Some(uuid)) => format!("{}=GPU-{}", cuda::VISIBLE_DEVICES, &uuid.digits()[..8]),
        (true, None) => "-".into(),
        (false, _) => format!("{}={}", graphics::MESA_GPU, graphics::mesa_name(gpu.address)),
    }
}

fn notes(listing: &Listing) -> Vec<String> {
    let Listing { plan, rules, survey, .. } = listing;
    let mut notes = Vec::new();
    if rules.steers(Api::Hip) {
        let is_left_out =
            |gpu: &&_| !plan.amd.hip.contains(gpu) && plan.amd_start.isa_at(**gpu).is_some();
        notes.extend(plan.amd.rocr.iter().filter(is_left_out).map(|gpu| {
            format!("HIP is not shown {gpu} beside a GPU that keeps the override, as launches would fail")
        }));
    }
    if rules.steers(Api::Cuda) && plan.changes_cuda && plan.cuda.is_none() {
        notes.push("CUDA cannot be steered, as nothing tells which GPUs it has".into());
    }
    if rules.steers(Api::Vulkan) {
        notes.push(match plan.needs_vulkan_layer {
            true => {
                "Vulkan's games get this only under `run` and `env`, or by an [[app]] block".into()
            }
            false => "No rule concerns Vulkan, so its loader chooses the order".into(),
        });
    }
    let users_choice = graphics::users_choice(&survey.machine.environment);
    if let (Some(name), true) = (users_choice, rules.steered().any(Api::is_graphics)) {
        notes.push(format!(
            "OpenGL is left to your {name}, and so is Vulkan's order where no rule gives one"
        ));
    }
    notes
}
