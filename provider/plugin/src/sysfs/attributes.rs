//! The files under the device's directory whose contents change.

pub enum Value {
    Text(String),
    Invalid,
}

pub fn read(name: &str) -> Option<Value> {
    match name {
        "fw_ver" => Some(Value::Text(env!("CARGO_PKG_VERSION").into())),
        _ => name.starts_with("ports/1/gid_attrs/").then_some(Value::Invalid),
    }
}
