//! `culvert capture --print`. Without that flag it is only ever run in a namespace, by the e2e tests.

use std::process::Command;

fn print(action: &str, flags: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_culvert"));
    command.env_clear().args(["capture", action, "--print"]);
    let output = command.args(flags).output().unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

#[test]
fn lists_are_read_as_people_and_templates_write_them() {
    let script = |flags: &[&str]| print("install", &[&["--proxy-uid=7"], flags].concat()).unwrap();
    let plain = script(&["--exclude-outbound-ports=80,8000-8100"]);
    assert!(plain.contains("-A CULVERT_OUTPUT -p tcp --dport 8000:8100 -j RETURN\n"));
    let loose = [
        "--exclude-outbound-ports= 80 ,",
        "--exclude-outbound-ports=8000 - 8100",
        "--exclude-outbound-cidrs=",
        "--include-inbound-ports=*",
        "--include-outbound-cidrs=*",
    ];
    assert_eq!(script(&loose), plain);
}

#[test]
fn each_family_gets_its_own_addresses() {
    let flags = [
        "--proxy-mark=0x539",
        "--exclude-outbound-cidrs=192.0.2.7,2001:db8::/32",
    ];
    let script = print("install", &flags).unwrap();
    let (v4, v6) = script.split_once("ip -6").unwrap();
    assert!(v4.contains("-d 192.0.2.7/32 -j RETURN") && !v4.contains("2001:"));
    assert!(v6.contains("-d 2001:db8::/32 -j RETURN") && !v6.contains("192.0."));
    assert_eq!(
        print("install", &[flags[0], flags[1], "--ipv4-only"]).unwrap(),
        v4
    );
}

#[test]
fn mistakes_are_named() {
    for (flags, part) in [
        ("--exclude-inbound-ports=0", "\"0\" is not a port"),
        (
            "--exclude-inbound-ports=80,65536",
            "\"65536\" is not a port",
        ),
        ("--exclude-inbound-ports=90-80", "\"90-80\" is not a port"),
        ("--exclude-inbound-ports=*", "\"*\" is not a port"),
        ("--include-inbound-ports=", "the list is empty"),
        ("--include-outbound-cidrs=,", "the list is empty"),
        (
            "--exclude-inbound-cidrs=10.1.2.3/8",
            "write 10.0.0.0/8 for the block",
        ),
        (
            "--exclude-inbound-cidrs=::ffff:10.1.2.3",
            "write it as IPv4",
        ),
        (
            "--exclude-outbound-cidrs=db.test",
            "\"db.test\" is not an IP address",
        ),
        (
            "--exclude-outbound-cidrs=10.0.0.0/8\n-F",
            "is not an IP address",
        ),
        ("--proxy-mark=0", "above 0"),
        ("--dns --exclude-outbound-ports=50-60", "port 53"),
    ] {
        let flags: Vec<_> = flags.split(' ').chain(["--proxy-uid=7"]).collect();
        let error = print("install", &flags).unwrap_err();
        assert!(error.contains(part), "{error}");
    }
    assert!(print("install", &[]).unwrap_err().contains("--proxy-uid"));
}
