package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"text/tabwriter"
	"unicode/utf16"

	"go.yaml.in/yaml/v3"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/belay-k8s/belay"
)

// format is the value of --output. The zero value is text for people.
type format string

const (
	formatJSON format = "json"
	formatYAML format = "yaml"
)

func (f *format) String() string { return string(*f) }
func (*format) Type() string     { return "format" }

func (f *format) Set(value string) error {
	if *f = format(strings.ToLower(value)); *f != formatJSON && *f != formatYAML {
		return errors.New("choose json or yaml")
	}
	return nil
}

// printer is the only way to the terminal, since anyone who can annotate an
// object can put an escape sequence into what is printed.
type printer struct {
	genericiooptions.IOStreams
	format format
	warned sync.Map
}

// printable escapes whatever could move the cursor, forge a line or reorder text.
func printable(text string) string {
	var out strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}

func writeLine(w io.Writer, format string, args ...any) {
	fmt.Fprintln(w, printable(fmt.Sprintf(format, args...)))
}

// say prints a line for people. With --output it goes to standard error, so that
// standard output holds one document.
func (p *printer) say(format string, args ...any) {
	if p.format == "" {
		writeLine(p.Out, format, args...)
	} else {
		writeLine(p.ErrOut, format, args...)
	}
}

func (p *printer) sayBlockers(blockers []belay.Blocker) {
	for _, blocker := range blockers {
		p.say("! %s", blocker)
		p.say("  Remedy: %s", blocker.Remedy)
	}
}

// typed asks for a name as a confirmation.
func (p *printer) typed(ctx context.Context, kind, name string) error {
	writeLine(p.ErrOut, "Type the %s's name to go on:", kind)
	answer := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(p.In).ReadString('\n')
		answer <- strings.TrimSpace(line)
	}()
	select {
	case line := <-answer:
		if line == name {
			return nil
		}
	case <-ctx.Done():
	}
	return fail(exitRefused, "not confirmed, so nothing was changed")
}

// complain prints a line for each of the joined errors.
func (p *printer) complain(level string, err error) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok && strings.Contains(err.Error(), "\n") { //nolint:errorlint // It splits one errors.Join.
		for _, each := range joined.Unwrap() {
			p.complain(level, each)
		}
	} else if err != nil && err.Error() != "" {
		writeLine(p.ErrOut, "%s: %v", level, err)
	}
}

// warn reports a problem that the command works around, once.
func (p *printer) warn(err error) {
	if err == nil {
		return
	}
	if _, repeated := p.warned.LoadOrStore(err.Error(), nil); !repeated {
		p.complain("warning", err)
	}
}

func (p *printer) table(rows [][]string) {
	w := tabwriter.NewWriter(p.Out, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = printable(cell)
		}
		fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	_ = w.Flush()
}

// result prints the value in the format asked for, or else calls text.
func (p *printer) result(value any, text func()) error {
	if p.format == "" {
		text()
		return nil
	}
	document, err := json.MarshalIndent(value, "", "    ")
	if err != nil {
		return err
	}
	if p.format == formatYAML {
		document, err = toYAML(document)
	} else {
		document = append(escapeJSON(document), '\n')
	}
	if err != nil {
		return err
	}
	_, err = p.Out.Write(document)
	return err
}

// toYAML quotes every string that holds an unprintable character. Left to itself, YAML
// writes those that change the direction of text as they are.
func toYAML(document []byte) ([]byte, error) {
	var tree yaml.Node
	var value any
	if err := utiljson.Unmarshal(document, &value); err != nil {
		return nil, err
	}
	if err := tree.Encode(value); err != nil {
		return nil, err
	}
	var quote func(*yaml.Node)
	quote = func(node *yaml.Node) {
		if printable(node.Value) != node.Value {
			node.Style = yaml.DoubleQuotedStyle
		}
		for _, child := range node.Content {
			quote(child)
		}
	}
	quote(&tree)
	var out strings.Builder
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	encoder.CompactSeqIndent()
	if err := errors.Join(encoder.Encode(&tree), encoder.Close()); err != nil {
		return nil, err
	}
	lines := strings.Split(out.String(), "\n")
	for i, line := range lines {
		lines[i] = printable(line)
	}
	return []byte(strings.Join(lines, "\n")), nil
}

// escapeJSON escapes the unprintable characters that encoding/json lets through,
// such as DEL and the C1 controls. They can only be inside strings.
func escapeJSON(document []byte) (escaped []byte) {
	for _, r := range string(document) {
		if r == '\n' || strconv.IsPrint(r) {
			escaped = append(escaped, string(r)...)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			escaped = fmt.Appendf(escaped, `\u%04x`, unit)
		}
	}
	return escaped
}
