use pyo3::prelude::*;

pub fn register(_native: &Bound<'_, PyModule>) -> PyResult<()> {
    Ok(())
}
