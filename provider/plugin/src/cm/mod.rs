//! The kernel's side of librdmacm.

use crate::imports::Redirect;

/// The imports of librdmacm that are answered here.
pub const REDIRECTS: &[Redirect] = &[];
