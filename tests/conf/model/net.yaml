_target_: tests.kit.Net
plain: false
