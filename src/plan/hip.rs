//! HIP, which picks among the GPUs that ROCR hands it.

use super::{cuda, rocr};
use crate::host::Variables;
use crate::inventory::Gpu;

pub const VISIBLE_DEVICES: &str = "HIP_VISIBLE_DEVICES";
/// These count within what ROCR's variable leaves.
pub const INNER_LISTS: [&str; 3] =
    [rocr::OPENCL_VISIBLE_DEVICES, VISIBLE_DEVICES, cuda::VISIBLE_DEVICES];

/// Those of them that are meant for AMD's GPUs. Beside an NVIDIA GPU, CUDA's is meant for that one.
pub fn inner_lists(gpus: &[Gpu]) -> impl Iterator<Item = &'static str> {
    let has_nvidias = gpus.iter().any(Gpu::is_nvidias_own);
    INNER_LISTS.into_iter().filter(move |&name| name != cuda::VISIBLE_DEVICES || !has_nvidias)
}

/// The variable that HIP obeys. Its own beats CUDA's, even if it is empty. A value of just two
/// quotes counts as unset.
pub fn list_variable(environment: &Variables) -> Option<&'static str> {
    let is_set = |name: &&str| environment.raw(name).is_some_and(|value| value != "\"\"");
    [VISIBLE_DEVICES, cuda::VISIBLE_DEVICES].into_iter().find(is_set)
}

pub fn visible_list(environment: &Variables) -> Option<&str> {
    environment.get(list_variable(environment)?)
}

/// The GPUs that HIP's variable names, in its order.
pub fn visible<'g>(from_rocr: &[&'g Gpu], environment: &Variables) -> Vec<&'g Gpu> {
    rocr::filter(from_rocr, visible_list(environment))
}
