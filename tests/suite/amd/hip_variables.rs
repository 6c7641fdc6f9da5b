//! Our model of AMD's variables against the runtime, and what `run` makes of them.

use clsteer::gpu::{Gpu, Hardware};
use clsteer::policy::amd;
use clsteer::sys::Env;

use super::hip::buses;
use crate::bed::*;

for_each_runtime!(the_runtime_reads_its_variables_as_we_do);

const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const OPENCL: &str = "GPU_DEVICE_ORDINAL";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const CUDA: &str = "CUDA_VISIBLE_DEVICES";

fn buses_of(gpus: &[&Gpu]) -> Vec<String> {
    gpus.iter().map(|gpu| format!("{:02x}", gpu.address.topology.bus)).collect()
}

fn the_runtime_reads_its_variables_as_we_do(runtime: Runtime) {
    let machine = Machine::named("four-mi210");
    let gpus = Gpu::all(&machine.0.clone().try_into::<Hardware>().unwrap());
    for variables in [
        &[(ROCR, "")][..],
        &[(ROCR, "3,GPU-5555EEEE6666AB43,0")],
        &[(ROCR, "2,0,2,1")],
        &[(ROCR, "1,7,0"), (HIP, "")],
        &[(ROCR, "3,2,1"), (HIP, "2,2,0"), (CUDA, "1"), (OPENCL, "1,0,x,2")],
        &[(CUDA, "3,1"), (OPENCL, "")],
        &[(HIP, "0, 2"), (OPENCL, "3,02")],
        &[(CUDA, "GPU-41414141-4141-4141-4141-414141414141"), (OPENCL, "2")],
    ] {
        let environment = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        let environment = Env::from(environment.collect::<std::collections::BTreeMap<_, _>>());
        let from_rocr = amd::visible_to_rocr(&gpus, &environment);
        let of_hip = buses_of(&amd::visible_to_hip(&from_rocr, &environment));
        let of_opencl = buses_of(&amd::apply_mask(&from_rocr, environment.get(OPENCL)));

        let bed = machine.on(runtime).mode(Mode::Absent);
        let bed = variables.iter().fold(bed, |bed, (name, value)| bed.env(name, value));
        let mut expected = [of_hip, of_opencl];
        assert_eq!(buses(&bed.probe("hip devices").json()), expected, "{variables:?}");

        let steered = bed.clsteer("run --hide 43:00.0 --order gpu -- PROBE hip devices");
        for list in &mut expected {
            list.retain(|bus| bus != "43");
            list.sort();
        }
        assert_eq!(buses(&steered.expect(0).json()), expected, "{variables:?}");
    }
}
