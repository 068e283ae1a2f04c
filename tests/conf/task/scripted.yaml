_target_: tests.kit.Scripted
