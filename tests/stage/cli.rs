//! `stage MACHINE DIRECTORY` sets up a simulated machine for any OpenCL program, and prints the
//! variables that select it, one `NAME=value` a line.

#[path = "mod.rs"]
mod stage;

use std::path::Path;

fn main() {
    let [_, machine, root] = &std::env::args().collect::<Vec<_>>()[..] else {
        eprintln!("usage: stage MACHINE-FILE DIRECTORY");
        std::process::exit(2);
    };
    let machine = std::fs::read_to_string(machine).unwrap().parse().unwrap();
    let root = std::path::absolute(Path::new(root)).unwrap();
    let fake_driver = std::env::current_exe().unwrap().with_file_name("libfake_driver.so");
    let staged = stage::stage(&machine, &fake_driver, &root);
    for (nth, library) in staged.libraries.iter().enumerate() {
        stage::write(
            &root.join(format!("vendors/driver{nth}.icd")),
            format!("{}\n", library.display()),
        );
    }
    println!("OCL_ICD_VENDORS={}/vendors/", root.display());
    for (name, value) in staged.variables {
        println!("{name}={value}");
    }
}
