//! A value that can be replaced, and that is read with no lock.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

/// Earlier values are never freed, as another thread may still be using one.
pub struct Latest<T: 'static> {
    value: AtomicPtr<T>,
    shares: PhantomData<&'static T>,
}

impl<T> Latest<T> {
    pub const fn new() -> Self {
        Self { value: AtomicPtr::new(null_mut()), shares: PhantomData }
    }

    pub fn set(&self, value: &'static T) {
        self.value.store(std::ptr::from_ref(value).cast_mut(), Ordering::Release);
    }

    pub fn clear(&self) {
        self.value.store(null_mut(), Ordering::Release);
    }

    #[inline(always)]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is NULL, or the `&'static` that `set` stored.
        unsafe { self.value.load(Ordering::Acquire).as_ref() }
    }
}
