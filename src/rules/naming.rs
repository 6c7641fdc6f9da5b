//! What a device is called, and the answers that must agree with that.

use super::{Config, Names, Origin, Sourced};
use crate::identity::Device;
use crate::machine::{DeviceType, Isa};
use crate::text::printable;

#[derive(Clone, Debug)]
pub struct Naming {
    pub name: String,
    /// The template that gave the name.
    pub chosen_by: Option<Origin>,
    /// A new `CL_DEVICE_BOARD_NAME_AMD`.
    pub board: Option<String>,
    /// The true ISA and the compiler's target, where the name hides an override.
    pub hidden_override: Option<(Isa, Isa)>,
}

impl Naming {
    pub fn choose(device: &Device, config: &Config) -> Self {
        let mut renames = config.renames.iter().flatten();
        let rename =
            renames.find(|rename| rename.devices.iter().any(|rule| rule.value.matches(device)));
        let for_every_gpu = match &config.names {
            Some(Sourced { value: Names::Template(template), origin })
                if device.claims.device_type == DeviceType::Gpu =>
            {
                Some((template, origin))
            }
            _ => None,
        };
        // A template that needs an unknown fact gives way, as nothing is renamed on a guess.
        let mut templates = rename
            .map(|rename| (&rename.name.value, &rename.name.origin))
            .into_iter()
            .chain(for_every_gpu);
        let (chosen, chosen_by) = templates
            .find_map(|(template, origin)| Some((template.fill(device)?, origin.clone())))
            .unzip();

        let keep =
            config.disabled || matches!(config.names, Some(Sourced { value: Names::Keep, .. }));
        let reported = &device.claims.name;
        let name = chosen.clone().unwrap_or_else(|| {
            if keep { reported.clone() } else { printable(&device.true_name()) }
        });
        let model =
            device.model.as_deref().filter(|_| device.claims.has_blank_board()).map(printable);
        let hides_override = device.overridden() == Some(true) && name != *reported;
        Self {
            name,
            chosen_by,
            board: device.claims.board.as_ref().and(chosen.or(model)),
            hidden_override: device.isa.zip(device.claimed_isa).filter(|_| hides_override),
        }
    }
}
