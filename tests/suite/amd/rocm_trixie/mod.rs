//! Tests on one runtime only. `scripts/test` skips them by this module's name if it has no root.

mod containers;
mod diagnoses;
mod doctor_fix;
mod flatpak;
mod installation;
mod launchers;
mod listing;
mod load_order;
mod loaders;
mod logins;
mod privileges;
mod processes;
mod programs;
mod services;
mod shells;
mod simulator;
mod slurm;
mod system_rules;
