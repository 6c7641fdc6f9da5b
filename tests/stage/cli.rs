//! `stage MACHINE DIRECTORY [DEBIAN-ROOT]` sets up a simulated machine for any OpenCL program, on
//! the fake driver or on the AMD runtime of that root. It prints the arguments for `env` that go
//! before the program, one a line.

#[path = "mod.rs"]
mod stage;

use std::path::PathBuf;

use stage::sandbox::Sandbox;

fn main() {
    let paths: Vec<PathBuf> =
        std::env::args_os().skip(1).map(|path| std::path::absolute(path).unwrap()).collect();
    let (machine, directory, debian_root) = match &paths[..] {
        [machine, directory] => (machine, directory, None),
        [machine, directory, debian_root] => (machine, directory, Some(debian_root)),
        _ => {
            eprintln!("usage: stage MACHINE-FILE DIRECTORY [DEBIAN-ROOT]");
            std::process::exit(2);
        }
    };
    let machine = std::fs::read_to_string(machine).unwrap().parse().unwrap();
    let program = std::env::current_exe().unwrap();
    let examples = program.parent().unwrap();
    let staged = match debian_root {
        None => stage::stage(&machine, &examples.join("libfake_driver.so"), directory),
        Some(root) => stage::stage_for_runtime(&machine, root, directory),
    };
    for (nth, library) in staged.libraries.iter().enumerate() {
        stage::write(
            &directory.join(format!("vendors/driver{nth}.icd")),
            format!("{}\n", library.display()),
        );
    }
    println!("OCL_ICD_VENDORS={}/vendors/", directory.display());
    for (name, value) in staged.variables {
        println!("{name}={value}");
    }
    if let Some(root) = debian_root {
        let sandbox = Sandbox {
            root: root.clone(),
            directory: directory.clone(),
            simulator: stage::simulator::build(directory),
            // Cargo's output directory has the library, the command and the probe.
            shared: vec![examples.parent().unwrap().into()],
            own_system: None,
            mounts: Vec::new(),
            has_daemons: false,
            users_of: None,
            user: 0,
        };
        sandbox.command_line().iter().for_each(|word| println!("{}", word.to_str().unwrap()));
    }
}
