//! Tests on one runtime only. `scripts/test` skips them by this module's name if it has no root.

mod containers;
mod diagnoses;
mod flatpak;
mod installation;
mod launchers;
mod listing;
mod load_order;
mod loaders;
mod logins;
mod mending;
mod privileges;
mod programs;
mod services;
mod shells;
mod simulator;
mod slurm;
mod system_rules;
