package explain

import (
	"slices"
	"strconv"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
)

// Tree is an object, what blocks it, and the objects that it leads to.
type Tree struct {
	Object belay.Ref `json:"object"`
	// Status is a phrase for people, in no fixed format.
	Status   string          `json:"status,omitempty"`
	Blockers []belay.Blocker `json:"blockers,omitempty"`
	Children []*Tree         `json:"children,omitempty"`
	// Hidden, on the root, is what could not be read: a resource, or with none a whole
	// namespace. Nothing is concluded from it.
	Hidden []authorizationv1.ResourceAttributes `json:"hidden,omitempty"`
}

// access is a part of the cluster that the caller may not read, or that was left out. Its
// Resource has its group, as RBAC's messages do, and is empty for a whole namespace.
type access = authorizationv1.ResourceAttributes

// AllBlockers returns each blocker in the tree once, from the top down.
func (t *Tree) AllBlockers() []belay.Blocker {
	var all []belay.Blocker
	t.walk(func(branch *Tree) { all = append(all, branch.Blockers...) })
	return engine.Distinct(all)
}

func (t *Tree) walk(visit func(*Tree)) {
	visit(t)
	for _, child := range t.Children {
		child.walk(visit)
	}
}

func (t *Tree) add(object belay.Ref, status ...string) *Tree {
	child := &Tree{Object: object, Status: phrase(status...)}
	t.Children = append(t.Children, child)
	return child
}

// place puts each blocker on the branch of its object, or else on the root.
func (t *Tree) place(blockers []belay.Blocker) {
	for _, blocker := range blockers {
		home := t
		t.walk(func(branch *Tree) {
			if branch.Object == blocker.Object && home == t {
				home = branch
			}
		})
		if !slices.Contains(home.Blockers, blocker) {
			home.Blockers = append(home.Blockers, blocker)
		}
	}
}

// explain places the causes that the tree does not show yet, and takes back any advice
// to wait that one of them makes futile.
func (t *Tree) explain(s *snapshot, causes []cause) {
	for _, c := range causes {
		// An error shows at once, and a wait once it is overdue.
		if c.depth != working && (c.depth != waiting || s.overdue(c)) {
			t.show(c.Blocker)
		}
	}
	t.redirect(causes)
}

// show places a blocker, unless the tree has one of that reason and object.
func (t *Tree) show(b belay.Blocker) {
	if !slices.ContainsFunc(t.AllBlockers(), func(k belay.Blocker) bool { return k.Reason == b.Reason && k.Object == b.Object }) {
		t.place([]belay.Blocker{b})
	}
}

// redirect leaves a VM's disks to their own causes, unless no pod will ask for them.
func (t *Tree) redirect(causes []cause) {
	redirect(t.Blockers, causes)
	for _, child := range t.Children {
		if child.Object.Kind != kube.Claims.Kind {
			child.redirect(causes)
		} else {
			child.redirect(slices.DeleteFunc(slices.Clone(causes), func(c cause) bool { return c.Reason != ReasonTargetLacksDisk }))
		}
	}
}

// String draws the tree for a terminal, an object to a line. Control characters
// in text from the cluster are escaped.
func (t *Tree) String() string {
	var out strings.Builder
	t.draw(&out, "", "")
	return out.String()
}

func (t *Tree) draw(out *strings.Builder, first, rest string) {
	line := t.Object.String()
	if t.Status != "" {
		line += " (" + t.Status + ")"
	}
	writeLine(out, first, line)
	margin := rest + "   "
	if len(t.Children) > 0 {
		margin = rest + "│  "
	}
	for _, blocker := range t.Blockers {
		message := blocker.Message
		if blocker.Object != t.Object {
			message = blocker.Object.String() + ": " + message
		}
		writeLine(out, margin, "! "+string(blocker.Reason)+": "+message)
		writeLine(out, margin, "  Remedy: "+blocker.Remedy)
	}
	for i, child := range t.Children {
		if i < len(t.Children)-1 {
			child.draw(out, rest+"├─ ", rest+"│  ")
		} else {
			child.draw(out, rest+"└─ ", rest+"   ")
		}
	}
}

func writeLine(out *strings.Builder, margin, text string) {
	out.WriteString(margin)
	for _, r := range text {
		if strconv.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	out.WriteByte('\n')
}

// phrase joins the parts that are not empty.
func phrase(parts ...string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(parts), func(part string) bool { return part == "" }), ", ")
}

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

func on(node string) string { return when(node != "", "on "+node) }
