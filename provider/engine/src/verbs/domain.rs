//! Protection domains.

use super::Context;
use crate::objects::Domain;
use crate::{Pd, Result};

impl Context {
    pub fn alloc_pd(self) -> Result<Pd> {
        self.add_domain(None)
    }

    /// A domain that protects like `pd`. [`Context::dealloc_pd`] frees it.
    pub fn alloc_parent_domain(self, pd: Pd) -> Result<Pd> {
        self.add_domain(Some(pd))
    }

    fn add_domain(self, stands_for: Option<Pd>) -> Result<Pd> {
        let resources = &mut self.device.lock().core.resources;
        resources.domains.ensure_room("max_pd", self.limits().max_pd)?;
        let stands_for = stands_for.map(|pd| resources.domain(self.id, pd)).transpose()?;
        stands_for.into_iter().for_each(|pd| resources.domains.retain(pd));
        Ok(resources.domains.insert(self.id, Domain { stands_for, datagram_qps: 0 }))
    }

    pub fn dealloc_pd(self, pd: Pd) -> Result<()> {
        let domains = &mut self.device.lock().core.resources.domains;
        domains.remove(self.id, pd)?.stands_for.into_iter().for_each(|pd| domains.release(pd));
        Ok(())
    }
}
