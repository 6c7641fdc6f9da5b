//! `clsteer __probe`, the child process in which the other commands open drivers.

mod as_program;

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use clsteer::config::{Api, Rules};
use clsteer::host::Variables;
use clsteer::host::image::Image;
use clsteer::host::library::Library;
use clsteer::opencl::ffi::{DeviceList, DriverLibrary, NotADriver, Platform};
use clsteer::opencl::loader::Loader;
use clsteer::plan::cuda::{CudaGpu, instance_at};
use clsteer::rocr;
use clsteer::settings::{self, Settings};

use crate::arguments::Flags;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::survey::{Answer, State};
use crate::system::{cuda, probe_process};

/// Like ocl-icd, this opens all libraries and then starts each. It answers for the last one.
pub fn answer(
    context: &Context,
    steering: Option<&Flags>,
    lists_agents: bool,
    api: Option<Api>,
    libraries: &[PathBuf],
) -> Result {
    probe_process::confine().map_err(Failure::new)?;
    let out = probe_process::take_stdout().map_err(Failure::new)?;
    let opened: Vec<_> = libraries.iter().map(|name| probe_process::load_library(name)).collect();
    if let Some(flags) = steering {
        let mut rules = Rules::default();
        rules.add_lower(flags.as_source(&mut Vec::new()));
        settings::preset(Settings { variables: context.variables.clone(), rules });
        rocr::install();
    }
    let mut answer = Answer::default();
    for library in opened {
        answer = match (library, api) {
            (Ok(library), Some(api)) => as_program::start(api, library, &context.variables, &out),
            (Ok(library), None) if lists_agents => {
                Answer { agents: rocr::agents::start_and_list_gpus(library), ..Answer::default() }
            }
            (Ok(library), None) => examine(library, &context.variables),
            // The dynamic linker gives us nothing but its message.
            (Err(error), _) if error.contains("wrong ELF class") => {
                Answer::failed(State::OtherClass, &error)
            }
            (Err(error), _) => Answer::failed(State::DoesNotLoad, &error),
        };
    }
    answer.amd_runtime = rocr::machine_at_start().map(|machine| machine.amd_runtime.clone());
    serde_json::to_writer(out, &answer).map_err(Failure::new)?;
    probe_process::exit_now()
}

fn examine(library: Library, variables: &Variables) -> Answer {
    let entry = library.symbol(c"clGetExtensionFunctionAddress");
    let image = entry.and_then(|entry| Image::containing(entry.addr().get()));
    let driver = match DriverLibrary::new(library) {
        Ok(driver) => driver,
        Err(NotADriver::Clsteer) => return Answer::failed(State::Clsteer, ""),
        Err(why) => {
            let mut answer = Answer::failed(State::NotADriver, &why.to_string());
            if why == NotADriver::Loader {
                answer.loader = Some(Loader::recognise(image.as_ref(), &Variables::default()));
            }
            examine_other_api(library, variables, &mut answer);
            return answer;
        }
    };
    let platforms = Platform::all_of(&driver);
    let claims = |platform| DeviceList::of(platform).claims(platform);
    // The dynamic linker too takes two names of one file for one library.
    let file = image.and_then(|image| image.path().metadata().ok());
    Answer {
        state: if platforms.is_empty() { State::NoPlatform } else { State::Works },
        resolved: file.map(|file| format!("{}:{}", file.dev(), file.ino())),
        platforms: platforms.iter().map(claims).collect(),
        has_node_overrides: has_node_overrides(library),
        ..Answer::default()
    }
}

/// `None` unless the library is AMD's ROCR, or links it.
fn has_node_overrides(library: Library) -> Option<bool> {
    let runtime = Image::containing(library.symbol(c"hsa_init")?.addr().get())?;
    Some(rocr::has_node_overrides(&runtime))
}

fn examine_other_api(library: Library, variables: &Variables, answer: &mut Answer) {
    answer.has_node_overrides = has_node_overrides(library);

    let with_instance = |(number, (address, uuid))| CudaGpu {
        address,
        uuid,
        instance: instance_at(number, variables),
    };
    answer.cuda = cuda::gpus(library)
        .ok()
        .map(|gpus| gpus.into_iter().enumerate().map(with_instance).collect());
}
