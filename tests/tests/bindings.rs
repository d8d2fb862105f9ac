//! The plugin's checked-in bindings must say what the C compiler says.

use std::fs;
use std::path::Path;
use std::process::Command;

use softverbs_tests::{newer_rdma_core, repository};

/// One number, as a C expression and as a Rust expression.
struct Fact {
    c: String,
    rust: String,
}

/// Every constant, and the size, alignment and field offsets of every type that C can name.
fn facts(bindings: &str) -> Vec<Fact> {
    let mut facts = Vec::new();
    let mut fact = |c: String, rust: String| facts.push(Fact { c, rust });
    let mut open = None;
    for line in bindings.lines() {
        match line.split([' ', ':']).collect::<Vec<_>>()[..] {
            ["pub", "const", name, ..] => fact(name.into(), name.into()),
            ["pub", kind @ ("struct" | "union"), name, "{"] if !name.contains("__bindgen") => open = Some((kind, name)),
            ["", "", "", "", "pub", field, ..] if !field.contains("bindgen") && !field.starts_with("_address") => {
                let Some((kind, name)) = open else { continue };
                let c_field = field.trim_end_matches('_');
                fact(format!("offsetof({kind} {name}, {c_field})"), format!("offset_of!({name}, {field})"));
                fact(format!("sizeof({kind} {name})"), format!("size_of::<{name}>()"));
                fact(format!("_Alignof({kind} {name})"), format!("align_of::<{name}>()"));
            }
            ["}"] => open = None,
            _ => {}
        }
    }
    facts.sort_by(|a, b| a.c.cmp(&b.c));
    facts.dedup_by(|a, b| a.c == b.c);
    facts
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn bindings_agree_with_the_c_compiler() {
    let Some(prefix) = newer_rdma_core() else { return };
    let sources = repository().join("provider/sys/src");
    let bindings = fs::read_to_string(sources.join("bindings.rs")).unwrap();
    let facts = facts(&bindings);
    assert!(facts.len() > 800, "only {} facts were recognised", facts.len());

    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bindings");
    fs::create_dir_all(&folder).unwrap();
    let in_folder = |program: &str| {
        let mut command = Command::new(program);
        command.current_dir(&folder);
        command
    };

    // The three types that come from the libc crate, with the sizes that it gives them.
    let borrowed = [
        ("pthread_cond_t", size_of::<libc::pthread_cond_t>()),
        ("pthread_mutex_t", size_of::<libc::pthread_mutex_t>()),
        ("timespec", size_of::<libc::timespec>()),
    ];
    let libc: String = borrowed.iter().map(|(name, size)| format!("pub type {name} = [u64; {size} / 8];")).collect();
    let values: String = facts.iter().map(|fact| format!("{} as i64,\n", fact.rust)).collect();
    let printer = format!(
        "{bindings} mod libc {{ {libc} }} use std::mem::offset_of;
         fn main() {{ for value in [{values}] {{ println!(\"{{value}}\") }} }}"
    );
    fs::write(folder.join("printer.rs"), printer).unwrap();
    output_of(in_folder("rustc").args(["--edition=2024", "--cap-lints=allow", "printer.rs"]));
    let values = output_of(&mut Command::new(folder.join("printer")));

    let assertions: String = (facts.iter().zip(values.lines()))
        .map(|(Fact { c, .. }, value)| format!("_Static_assert({c} == {value}, \"{c} is {value} in Rust\");\n"))
        .collect();
    fs::write(folder.join("check.c"), format!("#include <stddef.h>\n#include \"bindings.h\"\n{assertions}")).unwrap();
    let include = prefix.join("include");
    output_of(in_folder("cc").args(["-fsyntax-only", "check.c", "-I"]).arg(include).arg("-I").arg(sources));
}
