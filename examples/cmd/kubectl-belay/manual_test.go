package main

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/belay-k8s/belay/examples/internal/manual"
)

// help returns what a command line prints with --help, which parses it and runs nothing.
func help(t *testing.T, args ...string) string {
	streams, _, out, complaints := genericiooptions.NewTestIOStreams()
	if code := run(t.Context(), append(args, "--help"), streams); code != exitOK {
		t.Errorf("the manual shows %q: %s", args, complaints)
	}
	return out.String()
}

func TestTheManualsCommandLinesParse(t *testing.T) {
	for _, args := range manual.Commands(t, "kubectl[ -]belay") {
		help(t, args...)
	}
}

func TestTheManualListsExactlyTheCommands(t *testing.T) {
	listed := []string{"completion", "help"}
	for _, row := range regexp.MustCompile("(?m)^\\| `(.*?)` \\|").FindAllStringSubmatch(manual.Read(t, "kubectl"), -1) {
		listed = append(listed, strings.Split(row[1], "`, `")...)
	}
	var commands []string
	for _, line := range regexp.MustCompile(`(?m)^  ([a-z]+)  +[A-Z]`).FindAllStringSubmatch(help(t), -1) {
		commands = append(commands, line[1])
	}
	if slices.Sort(listed); !slices.Equal(listed, commands) {
		t.Errorf("it lists %v, and the help has %v", listed, commands)
	}
}

func TestTheManualListsExactlyTheExitCodes(t *testing.T) {
	var listed []string
	for _, row := range regexp.MustCompile(`(?m)^\| (\d) \| (.*) \|$`).FindAllStringSubmatch(manual.Read(t, "kubectl"), -1) {
		listed = append(listed, "  "+row[1]+"  "+row[2])
	}
	_, codes, _ := strings.Cut(exitCodeHelp, "\n")
	if len(listed) != int(exitLost)+1 || !strings.EqualFold(strings.Join(listed, "\n"), codes) {
		t.Errorf("it lists %q, and the help has\n%s", listed, codes)
	}
}
