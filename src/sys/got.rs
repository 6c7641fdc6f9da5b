//! The global offset table (GOT), through which a loaded object calls other objects' functions:
//! finding its entries, and replacing function pointers in memory that may be read-only.

use std::borrow::Cow;
use std::ffi::{c_int, c_void};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use elf::abi::{self, DT_JMPREL, DT_PLTRELSZ, DT_RELA, DT_RELASZ, DT_STRSZ, DT_STRTAB, DT_SYMTAB};
use elf::dynamic::DynamicTable;
use elf::endian::NativeEndian;
use elf::file::Class;
use elf::relocation::{Rela, RelaIterator};
use elf::string_table::StringTable;
use elf::symbol::SymbolTable;

use super::dl::LoadedObject;

/// The relocation types that put just a function's address into a GOT entry.
const GOT_RELOCATIONS: &[u32] = if cfg!(target_arch = "x86_64") {
    &[abi::R_X86_64_JUMP_SLOT, abi::R_X86_64_GLOB_DAT]
} else if cfg!(target_arch = "aarch64") {
    &[abi::R_AARCH64_JUMP_SLOT, abi::R_AARCH64_GLOB_DAT]
} else {
    &[]
};

/// The dynamic relocations and symbols of a loaded object, which locate its GOT entries.
pub struct Got<'a> {
    object: &'a LoadedObject,
    relocations: Vec<Rela>,
    symbols: Cow<'a, [u8]>,
    names: Cow<'a, [u8]>,
}

impl<'a> Got<'a> {
    /// Reads the object's dynamic section. `None` if a table is missing, or is not within the
    /// object.
    pub fn new(object: &'a LoadedObject) -> Option<Self> {
        let dynamic = object.dynamic_section()?;
        let dynamic = DynamicTable::new(NativeEndian, Class::ELF64, &dynamic);
        let value = |tag| Some(dynamic.iter().find(|entry| entry.d_tag == tag)?.d_val() as usize);
        // On the processors of `GOT_RELOCATIONS`, glibc has made these addresses absolute.
        let table = |tag, size| object.bytes_at(value(tag)?, size);
        let mut relocations = Vec::new();
        for (start, size) in [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)] {
            let Some(size) = value(size) else { continue };
            let bytes = table(start, size)?;
            let all = RelaIterator::new(NativeEndian, Class::ELF64, &bytes);
            relocations.extend(all.filter(|relocation| relocation.r_sym != 0));
        }
        // Nothing states the length of the table of symbols, so we take as much as is used.
        let last_used = relocations.iter().map(|relocation| relocation.r_sym as usize).max()?;
        let symbols = table(DT_SYMTAB, (last_used + 1) * size_of::<libc::Elf64_Sym>())?;
        Some(Self { object, relocations, symbols, names: table(DT_STRTAB, value(DT_STRSZ)?)? })
    }

    /// The addresses of a function's GOT entries. `None` if the object refers to it in any other
    /// way.
    pub fn entries_for(&self, name: &[u8]) -> Option<Vec<usize>> {
        let symbols = SymbolTable::new(NativeEndian, Class::ELF64, &self.symbols);
        let names = StringTable::new(&self.names);
        let mut entries = Vec::new();
        for relocation in &self.relocations {
            let symbol = symbols.get(relocation.r_sym as usize).ok()?;
            if names.get_raw(symbol.st_name as usize).ok()? != name {
                continue;
            }
            if !GOT_RELOCATIONS.contains(&relocation.r_type) || !symbol.is_undefined() {
                return None;
            }
            entries.push(self.object.base().checked_add(relocation.r_offset as usize)?);
        }
        Some(entries)
    }
}

/// A new value for one pointer in another library's memory.
#[derive(Clone, Copy)]
pub struct PointerWrite {
    /// The address of the pointer.
    pub at: usize,
    pub value: usize,
}

/// Makes the writes in the order given: all of them, or none. `has_code` says that the pointers
/// share their pages with code, which must stay executable.
///
/// # Safety
/// Each address is that of an aligned pointer, and its readers can take the new value. No other
/// thread changes the protection of these pages meanwhile.
pub unsafe fn write_pointers(writes: &[PointerWrite], has_code: bool) -> io::Result<()> {
    let protection = if has_code { libc::PROT_READ | libc::PROT_EXEC } else { libc::PROT_READ };
    let mut unprotected = Vec::new();
    for write in writes {
        let Err(error) = check_writable(write.at) else { continue };
        // SAFETY: only the right to write is added.
        unsafe { protect_page(write.at, protection | libc::PROT_WRITE) }?;
        // Any other error means that the check was refused. The page may then hold live data, so
        // it must stay writable.
        if error.raw_os_error() == Some(libc::EFAULT) {
            unprotected.push(UnprotectedPage { address: write.at, protection });
        }
    }
    for write in writes {
        // SAFETY: the pointer is aligned and writable now. The store is atomic, as other threads
        // may be calling through it.
        unsafe { AtomicUsize::from_ptr(write.at as *mut usize) }
            .store(write.value, Ordering::Release);
    }
    Ok(())
}

/// Has the kernel OR zero into the word at this address. That changes nothing, needs no `/proc`,
/// and gives an error where a store of ours would fault. See `FUTEX_WAKE_OP` in futex(2).
fn check_writable(address: usize) -> io::Result<()> {
    let without_waiters = 0_u32;
    let or_zero = libc::FUTEX_OP(libc::FUTEX_OP_OR, 0, libc::FUTEX_OP_CMP_EQ, 0);
    let operation = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    let (wake, wake_second) = (0_usize, 0_usize);
    // SAFETY: the kernel checks both addresses, and leaves both words as they are.
    let result = unsafe {
        let first = &raw const without_waiters;
        libc::syscall(libc::SYS_futex, first, operation, wake, wake_second, address, or_zero)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// # Safety
/// The page that holds `address` loses no right that anything relies on.
unsafe fn protect_page(address: usize, protection: c_int) -> io::Result<()> {
    // SAFETY: sysconf only reads, and the page keeps the rights that it needs.
    let result = unsafe {
        let size = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::mprotect((address - address % size) as *mut c_void, size, protection)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A read-only page that is writable until this is dropped.
struct UnprotectedPage {
    address: usize,
    protection: c_int,
}

impl Drop for UnprotectedPage {
    fn drop(&mut self) {
        // SAFETY: the page gets back the rights that it had.
        let _ = unsafe { protect_page(self.address, self.protection) };
    }
}
