//! The flags of `docker run` and `podman run`.
//!
//! They hold only paths, numbers and ids, so a shell that splits `$(…)` finds no space or pattern.

use clsteer::plan::{Container, cuda};

use crate::system::shell;

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Docker,
    Podman,
}

pub fn flags(engine: Engine, container: &Container, host_has_nvidias: bool) -> Vec<String> {
    let mut flags = Vec::new();
    flags.extend(container.has_amds.then(|| "--device=/dev/kfd".to_owned()));
    flags.extend(container.render_nodes.iter().map(|node| format!("--device={node}")));
    let ids = cuda::list_naming(&container.cuda);
    match (engine, container.cuda.len()) {
        // CUDA's images ask for every GPU, and get them where NVIDIA's runtime is the default.
        (_, 0) if host_has_nvidias => flags.push("--env=NVIDIA_VISIBLE_DEVICES=void".into()),
        (_, 0) => {}
        (Engine::Docker, 1) => flags.push(format!("--gpus=device={ids}")),
        // Docker reads the value as CSV, so the quotes are for it. Of several flags one would count.
        (Engine::Docker, _) => flags.push(format!("--gpus=\"device={ids}\"")),
        (Engine::Podman, _) => {
            flags.extend(ids.split(',').map(|id| format!("--device=nvidia.com/gpu={id}")));
        }
    }
    let set = container.variables.iter().filter_map(|(name, value)| Some((name, value?)));
    flags.extend(set.map(|(name, value)| format!("--env={name}={}", value.to_string_lossy())));
    flags
}

/// For `$(…)`, which removes no quote. fish splits it only at the ends of lines.
pub fn as_lines(flags: &[String]) -> String {
    flags.iter().map(|flag| format!("{flag}\n")).collect()
}

/// One line, from which a shell reads the same words.
pub fn to_paste(flags: &[String]) -> String {
    let word = |flag: &String| if flag.contains('"') { shell::quote(flag) } else { flag.clone() };
    flags.iter().map(word).collect::<Vec<_>>().join(" ") + "\n"
}
